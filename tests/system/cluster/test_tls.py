"""TLS between all parties, under an authority of the operator's own."""

import aiohttp
import jwt
import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import TestServer
from cryptography.hazmat.primitives.asymmetric import ed25519

from agent_reach import AgentRuntime, AsyncClient, Hop, Task, Unavailable
from agent_reach.net import tls
from agent_reach.protocol.errors import AgentReachError
from agent_reach.testing import Cluster
from tests.router.tasks.stage import until


class Authority:
    def __init__(self, folder):
        self._folder, self._ca = folder, trustme.CA()
        folder.mkdir()
        self.ca_file = self._saved("ca", self._ca.cert_pem)

    def issue(self, host):
        issued = self._ca.issue_cert(host)
        return {
            "cert_file": self._saved(host, issued.cert_chain_pems[0]),
            "key_file": self._saved(f"{host}.key", issued.private_key_pem),
        }

    def _saved(self, name, blob):
        blob.write_to_path(path := self._folder / f"{name}.pem")
        return str(path)


@pytest.fixture
def ours(tmp_path, monkeypatch):
    authority = Authority(tmp_path / "ours")
    monkeypatch.setenv("AGENT_REACH_CA_FILE", authority.ca_file)
    return authority


async def work(hop: Hop) -> str:
    hop.progress("half")
    return "done"


@pytest.mark.parametrize("transport", ["link", "http"])
async def test_peers_routers_agents_and_callers_all_speak_tls(site, ours, monkeypatch, transport):
    files = ours.issue("127.0.0.1")
    secure = {"tls": files | {"ca_file": ours.ca_file}}
    with monkeypatch.context() as only_settings:
        only_settings.delenv("AGENT_REACH_CA_FILE")
        one = await site.registry(**secure)
        two = await site.registry(**secure, registry={"peers": [one.url]})
        router = await site.router(two, **secure, router={"route_timeout_grace": 0})
    runtime = AgentRuntime(registry=one.url, router=router.url, transport=transport, **files)
    runtime.skill(work)
    await site.enter(runtime)

    async with AsyncClient(router.url) as client:

        async def succeeded():
            record = await client.submit_task(Task(tags=["work"]))
            return record.state != "unrouted" and record

        record = await until(succeeded)
        kinds = [event.type async for event in client.stream(record.task_id)]
    assert (record.output, "progress" in kinds) == ("done", True)
    assert runtime.endpoint.startswith("https://")
    with pytest.raises(aiohttp.ClientError):
        await site.status(f"http://127.0.0.1:{router.port}/healthz")


async def test_services_in_one_process_need_no_certificate_for_loopback(ours, http):
    async with Cluster({"tls": ours.issue("reach.example")}) as cluster:
        named = {"ssl": tls.trusting(ours.ca_file), "server_hostname": "reach.example"}
        async with http.get(f"{cluster.router_url}/readyz", **named) as reply:
            assert reply.status == 200


@pytest.mark.parametrize("transport", ["link", "http"])
@pytest.mark.parametrize("fault", ["issuer", "mismatch"])
async def test_an_agent_with_the_wrong_certificate_gets_no_hop(
    site, ours, tmp_path, transport, fault
):
    files = (
        Authority(tmp_path / "theirs").issue("127.0.0.1")
        if fault == "issuer"
        else ours.issue("elsewhere.example")
    )
    registry = await site.registry()
    router = await site.router(registry, tls={"ca_file": ours.ca_file})
    runtime = AgentRuntime(registry=registry.url, transport=transport, **files)
    runtime.skill(work)
    await site.enter(runtime)

    error = (await router.api.run("work", timeout_sec=1))["error"]
    assert "unreachable" in error["detail"]
    assert "certificate is not trusted" in error["detail"] and fault in error["detail"]


async def test_a_caller_that_does_not_know_the_authority_is_told_so(site, ours, monkeypatch):
    router = await site.router(await site.registry(), tls=ours.issue("127.0.0.1"))
    monkeypatch.delenv("AGENT_REACH_CA_FILE")
    async with AsyncClient(router.url, retry_sec=0) as client:
        with pytest.raises(Unavailable, match=r"certificate is not trusted: .*issuer"):
            await client.list_tasks()


@pytest.mark.parametrize(
    ("key", "words"),
    [("none.pem", "No such file"), ("other.key.pem", "mismatch"), ("ca.pem", "PEM")],
)
def test_unusable_files_are_named_with_the_cause(ours, tmp_path, key, words):
    cert_file = ours.issue("127.0.0.1")["cert_file"]
    ours.issue("other")
    with pytest.raises(AgentReachError, match=f"(?i){key}.*{words}"):
        AgentRuntime(cert_file=cert_file, key_file=str(tmp_path / "ours" / key))


async def test_the_authority_is_trusted_for_an_issuer_a_webhook_and_a_target(ours, monkeypatch):
    key, seen = ed25519.Ed25519PrivateKey.generate(), []
    keys = {"keys": [jwt.get_algorithm_by_name("EdDSA").to_jwk(key.public_key(), as_dict=True)]}

    async def answer(request):
        seen.append(request.path)
        return web.json_response(keys)

    app = web.Application()
    app.router.add_route("*", "/{path}", answer)
    server = TestServer(app)
    await server.start_server(ssl=tls.serving(**ours.issue("127.0.0.1")))
    monkeypatch.delenv("AGENT_REACH_CA_FILE")
    settings = {
        "tls": {"ca_file": ours.ca_file},
        "agents": [{"id": "ann", "allowed_targets": ["inside"]}],
        "jwt": {"issuer": "us", "audience": "us", "jwks_url": str(server.make_url("/keys"))},
        "webhooks": [{"url": str(server.make_url("/hook")), "secret": "hush"}],
        "targets": [{"id": "inside", "base_url": str(server.make_url("/target"))}],
    }
    token = jwt.encode({"iss": "us", "aud": "us", "sub": "ann", "exp": 2**32}, key, "EdDSA")

    async with server, Cluster(settings) as cluster, cluster.async_client(token) as client:
        await client.reach("inside")
        await client.submit_task(Task(tags=["nobody"]))
        await until(lambda: "/hook" in seen)

    assert seen == ["/keys", "/target", "/hook"]
