import base64
import hmac
import json
import time

import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from agent_reach_hosting import jwts, settings_file
from agent_reach_hosting.settings_file import SettingsError
from tests.router.gateway.stage import reply, status

SHARED = "a shared key of more than thirty-two characters"
ISSUER = {"issuer": "https://issuer.test", "audience": "reach"}
PRIVATE = {
    "RS256": rsa.generate_private_key(65537, 2048),
    "ES256": ec.generate_private_key(ec.SECP256R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate(),
}


def claims(**changes):
    usual = {"iss": ISSUER["issuer"], "aud": "reach", "sub": "a", "exp": int(time.time()) + 600}
    return {key: value for key, value in (usual | changes).items() if value is not None}


def signed(algorithm, kid=None):
    return jwt.encode(claims(), PRIVATE[algorithm], algorithm, {"kid": kid} if kid else None)


def pem(algorithm):
    form = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    return PRIVATE[algorithm].public_key().public_bytes(*form).decode()


def jwk(algorithm, kid):
    public = PRIVATE[algorithm].public_key()
    return jwt.get_algorithm_by_name(algorithm).to_jwk(public, as_dict=True) | {"kid": kid}


def signed_with_hmac(key, **header):
    """By hand, because PyJWT will not take a public key for a shared one."""

    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    parts = {"alg": "HS256", **header}, claims()
    message = b".".join(encoded(json.dumps(part).encode()) for part in parts)
    return (message + b"." + encoded(hmac.digest(key.encode(), message, "sha256"))).decode()


@pytest.fixture
def verifying(gateway, outside, monkeypatch):
    """Starts a gateway with these `jwt` settings. Gives the status of a call with a token."""
    monkeypatch.setattr(jwts, "_FETCH_AT_MOST_EVERY_SEC", 0)

    async def start(**options):
        agents = [{"id": "a", "allowed_targets": ["tickets"]}]
        api = await gateway((await outside()).target(), agents=agents, jwt=ISSUER | options)

        async def status_with(token):
            return (await api.as_(token).reach()).status

        return status_with

    return start


async def test_a_jwt_needs_the_shared_key_and_every_claim_to_be_right(verifying):
    status_with = await verifying(key=SHARED)

    assert await status_with(jwt.encode(claims(), SHARED)) == 200
    assert await status_with(signed_with_hmac(SHARED)) == 200
    wrong_claims = [
        *({name: None} for name in ("iss", "aud", "sub", "exp")),
        *({name: "other"} for name in ("iss", "aud", "sub", "exp")),
        {"exp": int(time.time()) - 60},
        {"nbf": int(time.time()) + 600},
    ]
    tokens = [jwt.encode(claims(**each), SHARED) for each in wrong_claims]
    tokens += [jwt.encode(claims(), SHARED[::-1]), jwt.encode(claims(), None, "none")]
    for token in [*tokens, signed("RS256"), "a.b.c", "..", "é.é.é"]:
        assert await status_with(token) == 401, token


@pytest.mark.parametrize("algorithm", PRIVATE)
async def test_a_public_key_verifies_its_own_kind_and_is_never_a_shared_key(verifying, algorithm):
    status_with = await verifying(key=pem(algorithm))

    for other in PRIVATE:
        assert await status_with(signed(other)) == (200 if other == algorithm else 401)
    assert await status_with(signed_with_hmac(pem(algorithm))) == 401


async def test_a_key_set_is_cached_follows_rotation_and_outlasts_its_issuer(verifying, outside):
    issuer = await outside({"keys": [jwk("RS256", "old")]})
    status_with = await verifying(jwks_url=issuer.url)

    assert [await status_with(signed("RS256", kid)) for kid in ("old", "old", None)] == [200] * 3
    assert len(issuer.seen) == 1
    assert await status_with(signed_with_hmac(pem("RS256"), kid="old")) == 401

    shared = jwt.get_algorithm_by_name("HS256").to_jwk(SHARED, as_dict=True) | {"kid": "shared"}
    issuer.answers = [{"keys": [jwk("ES256", "new"), shared]}]
    assert await status_with(signed("ES256", "new")) == 200
    assert await status_with(signed("RS256", "old")) == 401
    assert await status_with(signed_with_hmac(SHARED, kid="shared")) == 401

    odd_keys = {"keys": [{"kty": "RSA", "n": 1, "e": 1}]}
    for broken in (status(500), reply(b"<html>"), [], {"keys": [1]}, {"keys": []}, odd_keys):
        issuer.answers = [broken]
        assert await status_with(signed("ES256", "unheard of")) == 401
        assert await status_with(signed("ES256", "new")) == 200


async def test_an_absent_issuer_is_an_outage_and_is_not_flooded(verifying, outside, monkeypatch):
    issuer = await outside(status(503))
    status_with = await verifying(jwks_url=issuer.url)
    monkeypatch.setattr(jwts, "_FETCH_AT_MOST_EVERY_SEC", 600)

    assert [await status_with(signed("ES256", kid)) for kid in "abc"] == [503] * 3
    assert len(issuer.seen) == 1


@pytest.mark.parametrize(
    ("key", "cause"), [("short", "32 characters"), ("-----BEGIN nonsense", "not a public key")]
)
def test_an_unusable_key_is_refused_at_start(key, cause):
    text = json.dumps({"agents": [{"id": "a"}], "jwt": ISSUER | {"key": key}})
    with pytest.raises(SettingsError, match=cause):
        settings_file.parse(text.encode(), "server.yaml", {})
