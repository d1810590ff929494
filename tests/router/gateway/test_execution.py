"""One request on the wire: data, pools, timeouts, TLS, and aiohttp's habits."""

import asyncio
import base64
import gzip
import socket
import ssl

import aiohttp
import pytest
import trustme
from aiohttp import web

from benchmarks.ports import free_port
from tests.router.gateway.stage import Calls, Gate, reply, status
from tests.router.tasks.stage import silence

ONCE = {"max_attempts": 1}
SECRET = "a-long-secret"


def binary(data, kind):
    return {"content_type": kind, "base64": base64.b64encode(data).decode()}


async def test_numbers_pass_both_ways_exactly(gateway, outside):
    text = f'{{"a":{2**53 + 1},"b":{-(2**70) - 1},"c":1,"d":1.0}}'
    system = await outside(reply(text.encode()))
    api = await gateway(system.target())

    body = f'{{"action":"create","request_id":"r","params":{text}}}'
    for accept in ("application/json", "application/msgpack"):  # the second is a repeat
        url, headers = f"{api.url}/reach/tickets", {"Accept": accept}
        async with api.session.post(url, data=body, headers=headers) as response:
            assert (await response.text()).count(text) == 2  # the parameters and the result

    assert [each.body.decode() for each in system.seen] == [text]


async def test_any_reply_becomes_data_and_breaks_no_listing(gateway, outside):
    zipped = {"Content-Encoding": "gzip"}
    cases = [
        (status(204), None),
        (reply(b"123", "text/plain"), "123"),
        (reply(b"<h1>Oops</h1>", "text/html"), "<h1>Oops</h1>"),
        (reply(gzip.compress(b'{"a": 1}'), **zipped), {"a": 1}),
        (reply(b'\xef\xbb\xbf{"a": 1}', "application/problem+json"), {"a": 1}),
        (reply('["中"]'.encode("gbk"), "application/json; charset=gbk"), ["中"]),
        (reply("é".encode("utf-16"), "text/plain; charset=utf-16"), "é"),
        (reply(b"caf\xe9", "text/plain; charset=nonsense"), binary(b"caf\xe9", "text/plain")),
        (reply(b"M\xfcller", "text/csv"), binary(b"M\xfcller", "text/csv")),
        (reply(b"M\xfcller", "text/csv; charset=latin-1"), "Müller"),
        (reply(b'["\xfc"]'), binary(b'["\xfc"]', "application/json")),
        (
            reply(b"%PDF\xe2", "application/pdf;charset=UTF-8"),
            binary(b"%PDF\xe2", "application/pdf"),
        ),
        (reply(b"%PDF-1", "application/pdf;charset=UTF-8"), binary(b"%PDF-1", "application/pdf")),
        (reply(b'{"a": NaN}'), '{"a": NaN}'),
        (reply(b'["\\ud800"]'), '["\\ud800"]'),
        (reply(b'{"cut'), '{"cut'),
        (reply(b"[" * 500 + b"]" * 500), "[" * 500 + "]" * 500),
        (reply(b"<a/>", "application/xml"), "<a/>"),
        (reply(b"PNG\0", "image/png"), binary(b"PNG\0", "image/png")),
        (reply(b"%PDF\xe2\xe3", "application/pdf"), binary(b"%PDF\xe2\xe3", "application/pdf")),
    ]
    system = await outside(*(answer for answer, _ in cases))
    api = await gateway(system.target())

    for _, data in cases:
        call = await api.reach()
        assert (call["state"], call["result"]["data"]) == ("delivered", data)
        assert "Content-Encoding" not in call.headers
    assert [each["result"]["data"] for each in await api.log()] == [d for _, d in reversed(cases)]


async def test_a_reply_is_bounded_after_decompression_and_then_counts_as_lost(gateway, outside):
    bomb = reply(gzip.compress(b" " * 1_000_000), **{"Content-Encoding": "gzip"})
    system = await outside(bomb)
    api = await gateway(system.target(max_reply_bytes=10_000))

    assert (await api.reach()).ending == (502, "unknown", "reply_too_large")
    assert (await api.reach("search")).ending == (502, "failed", "reply_too_large")
    assert len(system.seen) == 2


async def test_the_target_gets_our_headers_and_no_agent_gets_its_secrets(gateway, outside):
    quoted = f"{SECRET} and another-secret".encode()
    system = await outside(
        reply(b'{"%s": ["%s"]}' % (quoted, quoted)),
        reply(quoted, "text/plain"),
        reply(b"\0" + quoted, "image/png"),
    )
    own = {"X-Api-Key": "Token another-secret", "content-type": "application/vnd.api+json"}
    api = await gateway(system.target(secret=SECRET, headers=own))
    trace = f"00-{'a' * 32}-{'b' * 16}-01"

    headers = {"traceparent": trace, "Cookie": "mine", "X-Api-Key": "mine"}
    calls = [await api.send("POST", "/reach/tickets", {"action": "create"}, headers) for _ in "123"]

    clean = "[redacted] and [redacted]"
    expected = [{clean: [clean]}, clean, binary(b"\0" + clean.encode(), "image/png")]
    assert [call["result"]["data"] for call in calls] == expected
    sent = system.seen[0].headers
    assert [sent.getall(name) for name in own] == [[value] for value in own.values()]
    assert (sent["traceparent"], sent["Idempotency-Key"]) == (trace, calls[0]["call_id"])
    assert "Cookie" not in sent
    assert SECRET not in str([await api.log(), await api.target()])


@pytest.mark.journals("sqlite")
async def test_a_secret_in_a_query_or_a_cookie_is_hidden_when_the_reply_quotes_it(gateway, outside):
    system = await outside(
        lambda request: [request.raw_path, *request.query.values(), *request.cookies.values()]
    )
    base_url = f"{system.url}/?api_key=s3cret/a+b=="
    actions = {"create": {"path": "/all?key=s3cret-too&sort_key=created_at"}}
    cookie = {"Cookie": "sid=s3cret-crumb; lang=en"}
    api = await gateway(
        system.plain_target("plain", base_url=base_url),
        system.target(base_url=base_url, actions=actions, headers=cookie),
    )

    plain, with_actions = [await api.reach(to=each) for each in ("plain", "tickets")]

    hidden = "[redacted]"
    assert plain["result"]["data"] == [f"/?api_key={hidden}", hidden]
    path = f"/all?api_key={hidden}&key={hidden}&sort_key=created_at"
    assert with_actions["result"]["data"] == [path, hidden, hidden, "created_at", hidden, "en"]


async def test_cookies_are_not_kept_and_redirects_are_not_followed(gateway, outside):
    elsewhere = await outside()
    system = await outside(status(200, Set_Cookie="who=first"), status(307, Location=elsewhere.url))
    api = await gateway(system.target(base_url=system.url.replace("127.0.0.1", "localhost")))

    assert [(await api.reach())["result"]["status"] for _ in "12"] == [200, 307]
    assert "Cookie" not in system.seen[1].headers
    assert elsewhere.seen == []


async def test_failures_to_connect_and_to_read_are_told_apart(gateway, outside, exits):
    async def trickle(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(b" ")
            await asyncio.sleep(0.02)

    mute = exits.enter_context(socket.create_server(("127.0.0.1", 0)))  # never shakes hands
    mute_url = f"https://127.0.0.1:{mute.getsockname()[1]}"
    system = await outside(silence, trickle)
    api = await gateway(
        system.target(timeout_ms=200),
        system.target("mute", base_url=mute_url, connect_timeout_ms=50, retry=ONCE),
        system.target("down", base_url=f"http://127.0.0.1:{free_port()}", retry=ONCE),
    )

    assert (await api.reach(to="mute")).ending == (502, "failed", "connect_timeout")
    assert (await api.reach(to="down")).ending == (502, "failed", "connect_failed")
    for _ in ("silence", "trickle"):
        assert (await api.reach()).ending == (502, "unknown", "read_timeout")


async def test_a_fast_target_answers_while_150_calls_are_stuck_on_a_slow_one(gateway, outside):
    gate = Gate()
    slow, fast = await outside(gate), await outside()
    api = await gateway(slow.target("slow"), fast.target("fast"))

    stuck = await asyncio.gather(*(api.reach(to="slow", wait=0) for _ in range(150)))
    await slow.has_seen(100)
    quick = await asyncio.gather(*(api.reach(to="fast") for _ in range(20)))

    assert {call.ending for call in stuck} == {(202, "running", None)}
    assert {call.ending for call in quick} == {(200, "delivered", None)}
    assert ((await api.target("slow"))["calls_in_flight"], len(slow.seen)) == (150, 100)
    gate.set()
    assert {(await api.final(call))["state"] for call in stuck} == {"delivered"}
    assert ((await api.target("slow"))["calls_in_flight"], len(slow.seen)) == (0, 150)


async def test_a_full_queue_refuses_new_calls_and_loses_none_that_it_took(gateway, outside):
    gate = Gate()
    system = await outside(gate)
    api = await gateway(system.target(max_connections=2, max_queued=5))

    calls = await asyncio.gather(*(api.reach(wait=0, request_id=str(n)) for n in range(100)))
    taken = [call for call in calls if call.status != 429]

    assert {call.problem for call in calls if call not in taken} == {(429, "target_busy")}
    assert (await api.reach(wait=0, request_id=taken[0]["request_id"]))["deduplicated"]
    gate.set()
    assert [(await api.final(call))["state"] for call in taken] == ["delivered"] * 7


async def test_a_call_that_waits_too_long_for_a_connection_was_never_sent(gateway, outside):
    system = await outside(silence)
    api = await gateway(system.target(max_connections=1, queue_timeout_ms=20))

    await api.reach(wait=0)
    call = await api.reach()

    assert (call.ending, call["attempt_count"]) == ((502, "failed", "target_busy"), 0)


async def test_a_call_goes_on_when_its_caller_leaves(gateway, outside):
    gate = Gate()
    system = await outside(gate)
    api = await gateway(system.target())

    async with aiohttp.ClientSession() as session:
        caller = asyncio.create_task(Calls(session, api.url).reach())
        await system.has_seen(1)
        caller.cancel()
    gate.set()

    [call] = await api.log()
    assert (await api.final(call))["state"] == "delivered"


@pytest.fixture
async def private(outside, tmp_path):
    """An outside system whose certificate comes from the private CA in its `ca_file`."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    system = await outside(ssl=context)
    system.ca_file = str(tmp_path / "ca.pem")
    authority.cert_pem.write_to_path(system.ca_file)
    return system


async def test_a_private_ca_is_trusted_only_by_the_target_that_names_it(gateway, private):
    other_name = private.url.replace("127.0.0.1", "localhost")
    api = await gateway(
        private.target(ca_file=private.ca_file),
        private.target("unaware", retry=ONCE),
        private.target("misnamed", base_url=other_name, ca_file=private.ca_file, retry=ONCE),
    )

    assert (await api.reach()).ending == (200, "delivered", None)
    for target_id in ("unaware", "misnamed"):
        call = await api.reach(to=target_id)
        assert call.ending == (502, "failed", "tls_failed")
        assert "certificate" in call["error"]["detail"]
    assert len(private.seen) == 1


async def test_a_proxy_carries_plain_requests_and_tunnels_tls(gateway, outside, private, exits):
    heads = []

    async def pipe(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def relay(reader, writer):
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        if base64.b64encode(b"me:proxy-password").decode() not in heads[-1]:
            writer.write(b"HTTP/1.1 407 Who?\r\nContent-Length: 0\r\n\r\n")
        elif heads[-1].startswith("CONNECT"):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", private.server.port)
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))
        else:
            writer.write(b"HTTP/1.1 204 OK\r\nConnection: close\r\n\r\n")
        writer.close()

    server, plain = await asyncio.start_server(relay, "127.0.0.1", 0), await outside()
    exits.callback(server.close)
    proxy = f"http://me:proxy-password@127.0.0.1:{server.sockets[0].getsockname()[1]}"
    api = await gateway(
        plain.target("plain", proxy=proxy),
        private.target(proxy=proxy, ca_file=private.ca_file, secret=SECRET),
        private.target("locked", proxy=proxy.replace("me:", "you:"), retry=ONCE),
    )

    assert (await api.reach("query", {"id": 1}, to="plain"))["result"]["status"] == 204
    assert heads[0].startswith(f"GET {plain.url}/tickets/1 ") and plain.seen == []
    assert (await api.reach()).ending == (200, "delivered", None)
    assert heads[1].startswith("CONNECT") and SECRET not in heads[1]
    assert "Proxy-Authorization" not in private.seen[0].headers
    locked = await api.reach(to="locked")
    assert locked.ending == (502, "failed", "connect_failed") and "password" not in str(locked)
