import ssl
import time
import urllib.request

import jwt
import pytest
import trustme
from yarl import URL

from agent_reach.testing import Cluster
from agent_reach_registry.console.sessions import SESSION_SEC
from tests.hosting.wire import listed, register, send
from tests.registry.console.visitor import Visitor

SESSION = "agent_reach_session"
AGAIN = "/login?back=tasks"
PAGES = ["/", "/agents/worker", "/tasks", "/tasks/t", "/inbox", "/calls", "/calls.jsonl", "/map"]
PAGES += ["/schedules", "/try", "/tasks/t/record"]


def identities(**operator):
    return [
        {"id": "on-call", "token": "operator-token", "roles": ["operator"]} | operator,
        {"id": "worker", "token": "worker-token"},
    ]


@pytest.fixture(scope="module")
def guarded():
    with Cluster({"agents": identities()}) as cluster:
        register(cluster, token="worker-token")
        yield cluster


@pytest.fixture
def visitor(guarded):
    return Visitor(guarded.registry_url)


def is_drained(cluster):
    return [each["state"] for each in listed(cluster, token="worker-token").values()] == ["drained"]


@pytest.mark.parametrize("address", PAGES)
def test_a_stranger_is_sent_to_sign_in_and_a_program_gets_401(guarded, visitor, address):
    assert visitor.get(address).url.path == "/login"
    assert send(guarded.registry_url, "GET", address).status == 401
    assert send(guarded.registry_url, "GET", address, token="worker-token").status == 403


@pytest.mark.parametrize(
    "address", ["/tasks?state=failed", "/tasks/.t", "/tasks/t/record", "/calls.jsonl?last=1h"]
)
def test_signing_in_leads_to_the_page_that_was_asked_for(visitor, address):
    assert visitor.sign_in(" operator-token\r\n", address).url.path_qs == address


def test_signing_in_leads_nowhere_but_to_these_pages(visitor):
    form = visitor.get("/login")
    for back in (
        *("//other.invalid", "https://other.invalid", "/\\other.invalid", "a\r\nb", "a//b"),
        *("../x", "a/%2e%2E", "a/../../x", "a/b/.%2e?c", "a/..\\..", "a/.. ", "a/..#"),
    ):
        assert visitor.press(form, "login", token="operator-token", back=back).url.path_qs == "/"


@pytest.mark.parametrize(
    ("token", "told"),
    [("guess", "unknown"), ("", "unknown"), ("密码", "unknown"), ("worker-token", "role operator")],
)
def test_only_an_operator_signs_in(visitor, token, told):
    page = visitor.sign_in(token)
    assert (page.status, told in page.text, SESSION in visitor.cookies) == (403, True, False)


def test_a_jwt_signs_in_unless_it_has_expired_or_would_not_fit_the_cookies():
    def token(left_sec, **claims):
        claims |= {"iss": "i", "aud": "a", "sub": "on-call", "exp": time.time() + left_sec}
        return jwt.encode(claims, "k" * 32)

    issuer = {"issuer": "i", "audience": "a", "key": "k" * 32}
    with Cluster({"agents": identities(), "jwt": issuer}) as cluster:
        visitor = Visitor(cluster.registry_url)
        assert "has expired" in visitor.sign_in(token(-3600)).text
        assert "too long" in visitor.sign_in(token(3600, groups="g" * 12_000)).text
        for size in (11_800, 3000):  # the second leaves no piece of the first behind
            assert "No tasks yet" in visitor.sign_in(token(3600, groups="g" * size), AGAIN).text
            assert max(len(each.OutputString()) for each in visitor.cookies.values()) <= 4096
        assert "No tasks yet" in visitor.sign_in(token(3600), AGAIN).text


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_cookie_hides_the_token_and_is_kept_from_scripts_and_other_sites(guarded, scheme):
    visitor = Visitor(guarded.registry_url, X_Forwarded_Proto=scheme)
    page, cookie = visitor.sign_in("operator-token"), visitor.cookies[SESSION]
    assert "operator-token" not in cookie.value + page.body.decode()
    assert (cookie["httponly"], cookie["samesite"]) == (True, "Lax")
    assert bool(cookie["secure"]) == (scheme == "https")


def test_the_cookie_opens_the_pages_and_not_the_api(visitor):
    visitor.sign_in("operator-token")
    assert visitor.post("/v1/agents/worker/drain", {}).status == 401


def test_a_session_ends_by_signing_out_by_age_or_with_a_changed_cookie(visitor, monkeypatch):
    visitor.press(visitor.sign_in("operator-token"), "logout")
    assert visitor.get("/").url.path == "/login"

    visitor.sign_in("operator-token")
    visitor.cookies[SESSION] = visitor.cookies[SESSION].value.swapcase()
    assert visitor.get("/").url.path == "/login"

    assert visitor.sign_in("operator-token").url.path == "/"
    later = time.time() + SESSION_SEC + 2
    monkeypatch.setattr(time, "time", lambda: later)
    assert visitor.get("/").url.path == "/login"


@pytest.mark.parametrize("shared", ["data_dir", "service_token"])
def test_a_session_outlasts_its_registry_but_not_its_token(tmp_path, shared):
    def lands_on(**operator):
        with Cluster({shared: str(tmp_path), "agents": identities(**operator)}) as cluster:
            visitor = Visitor(cluster.registry_url)
            if not cookies:
                visitor.sign_in("operator-token")
                cookies.update(visitor.cookies)
            visitor.cookies.update(cookies)
            return visitor.get("/").url.path

    cookies = {}
    assert [lands_on(), lands_on()] == ["/", "/"]
    assert [lands_on(token="rotated"), lands_on(roles=["caller"])] == ["/login", "/login"]


def test_signing_out_works_while_the_token_is_refused(tmp_path):
    """Or the session would come back with the identity."""
    with Cluster({"data_dir": str(tmp_path), "agents": identities()}) as cluster:
        visitor = Visitor(cluster.registry_url)
        _, fields = visitor.sign_in("operator-token").form("logout")
    with Cluster({"data_dir": str(tmp_path), "agents": identities(enabled=False)}) as cluster:
        visitor.base = URL(cluster.registry_url)
        assert visitor.post("/logout", {}).status == 403
        assert visitor.cookies[SESSION].value
        assert visitor.post("/logout", fields).url.path == "/login"
        assert not visitor.cookies[SESSION].value


def test_a_form_counts_only_from_the_visitor_who_was_given_it(guarded, visitor):
    other = Visitor(guarded.registry_url)
    other.sign_in("operator-token")
    _, before_sign_in = visitor.get("/login").form("login")
    visitor.sign_in("operator-token")
    address, own = visitor.get("/agents/worker").form("drain")

    for fields in ({}, {"csrf": "é"}, before_sign_in, other.get("/agents/worker").form("drain")[1]):
        assert visitor.post(address, fields).status == 403
    visitor.headers["Sec-Fetch-Site"] = "same-site"
    assert visitor.post(address, own).status == 403
    assert visitor.get(address).status == 405
    assert not is_drained(guarded)

    visitor.headers["Sec-Fetch-Site"] = "same-origin"
    page = visitor.post(address, own)
    assert is_drained(guarded)
    visitor.press(page, "undrain")
    assert not is_drained(guarded)


def test_the_sign_in_form_is_guarded_too(visitor):
    assert visitor.post("/login", {"token": "operator-token"}).status == 403
    assert SESSION not in visitor.cookies


def test_open_pages_refuse_other_hosts_and_bare_forms(cluster):
    register(cluster)
    assert Visitor(cluster.registry_url, Host="other.invalid").get("/").status == 403
    assert Visitor(cluster.registry_url).post("/agents/worker/drain", {}).status == 403
    assert not is_drained(cluster)


@pytest.mark.parametrize("address", ["/login", "/", "/tasks", "/tasks/absent", "/try"])
def test_a_page_may_load_nothing_from_elsewhere_and_may_not_be_framed(visitor, address):
    visitor.sign_in("operator-token")
    headers = visitor.get(address).headers
    policy = dict(each.split(None, 1) for each in headers["Content-Security-Policy"].split(";"))
    assert policy["default-src"] == policy["frame-ancestors"] == policy["base-uri"] == "'none'"
    assert set(policy.values()) == {"'none'", "'self'"}
    assert headers["Cache-Control"] == "no-store"


@pytest.mark.parametrize("has_its_own_authority", [False, True])
def test_the_pages_reach_a_router_that_speaks_tls(tmp_path, has_its_own_authority):
    authority, cert_file, ca_file = trustme.CA(), tmp_path / "cert.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(cert_file)
    authority.cert_pem.write_to_path(ca_file)

    def tasks_page(cluster):
        trust = ssl.create_default_context(cafile=ca_file)
        with urllib.request.urlopen(f"{cluster.registry_url}/tasks", context=trust) as reply:
            return reply.read()

    tls = {"cert_file": str(cert_file)}
    with Cluster({"tls": tls}) as first:
        if has_its_own_authority:
            tls, registry = tls | {"ca_file": str(ca_file)}, {"router_urls": [first.router_url]}
            with Cluster({"tls": tls, "registry": registry}) as second:
                assert b"No tasks yet" in tasks_page(second)
        else:
            assert b"No tasks yet" in tasks_page(first)
