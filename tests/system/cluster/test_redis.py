"""Rate limits that routers count in Redis, and what happens without it."""

import asyncio
import signal
from collections import Counter

import pytest
from aiohttp import web

from agent_reach.protocol.errors import AgentReachError
from agent_reach_router.journal import redis_quotas
from agent_reach_router.journal.quotas import OverQuota, Quota
from benchmarks.servers import Redis
from tests.router.tasks.stage import until


@pytest.fixture
def timeout_sec():
    """So that a loaded machine is not taken for an outage."""
    return 30


@pytest.fixture
def redis(program, timeout_sec, monkeypatch):
    program("redis-server")
    monkeypatch.setattr(redis_quotas, "_TIMEOUT_SEC", timeout_sec)
    with Redis() as server:
        yield server


@pytest.fixture
async def gateways(site, redis, postgres, aiohttp_server):
    """Makes calls at two routers at once, under a limit of 10, and counts their statuses."""

    async def handle(request):
        reach.delivered += 1
        return web.Response()

    async def one(router, body):
        async with site.http.post(f"{router.url}/reach/stock", json=body) as reply:
            assert reply.status != 429 or 3500 < int(reply.headers["Retry-After"]) <= 3600
            return reply.status

    async def reach(count, **body):
        return Counter(await asyncio.gather(*(one(routers[n % 2], body) for n in range(count))))

    app = web.Application()
    app.router.add_post("/", handle)
    url = str((await aiohttp_server(app)).make_url("/"))
    settings = {
        "router": {"journal": (journal := postgres.new_journal()), "rate_limit_store": redis.url},
        "targets": [{"id": "stock", "base_url": url, "rate_limit": "10/hour"}],
    }
    registry = await site.registry()
    routers = [await site.router(registry, **settings) for _ in range(2)]
    reach.delivered = 0
    reach.counted_in_journal = lambda: int(
        postgres.sql("SELECT count(*) FROM quota_marks", journal)
    )
    return reach


@pytest.fixture
async def quotas(redis):
    quotas = redis_quotas.RedisQuotas(redis.url)
    yield quotas
    await quotas.close()


async def test_a_limit_holds_across_routers_and_repeats_spend_nothing(gateways):
    assert await gateways(20, request_id="same") == {200: 20}
    assert await gateways(30) == {200: 9, 429: 21}
    assert await gateways(2, request_id="same") == {200: 2}
    assert (gateways.delivered, gateways.counted_in_journal()) == (10, 0)


async def test_the_journal_counts_while_redis_is_down(gateways, redis, monkeypatch):
    assert await gateways(4) == {200: 4}
    redis.stop()
    assert await gateways(30) == {200: 10, 429: 20}
    assert gateways.counted_in_journal() == 10

    monkeypatch.setattr(redis_quotas, "_TRY_AGAIN_SEC", 0)
    redis.start()
    assert await gateways(30) == {200: 10, 429: 20}


@pytest.mark.parametrize("timeout_sec", [0.2])
async def test_the_journal_counts_while_redis_does_not_answer(gateways, redis):
    redis.popen.send_signal(signal.SIGSTOP)
    try:
        assert await gateways(50) == {200: 10, 429: 40}
    finally:
        redis.popen.send_signal(signal.SIGCONT)


async def test_a_call_spends_from_all_its_quotas_or_from_none(quotas):
    small, large = Quota("small", 1, 3600), Quota("large", 2, 60)
    assert await quotas.spend([large, small], []) == "spent"
    assert (await quotas.spend([large, small], [])).quota == small
    assert await quotas.spend([large], []) == "spent"
    assert isinstance(await quotas.spend([large], []), OverQuota)


async def test_the_window_slides(quotas):
    async def is_let_through():
        return await quotas.spend([Quota("brief", 1, 0.1)], []) == "spent"

    assert await is_let_through()
    await until(is_let_through)


@pytest.mark.parametrize("url", ["redis://127.0.0.1:port", "redis://:hush@127.0.0.1:1?colour=red"])
def test_a_wrong_url_is_refused_at_the_start(url):
    with pytest.raises(AgentReachError, match="rate_limit_store is not a usable URL"):
        redis_quotas.RedisQuotas(url)
