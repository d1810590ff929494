"""Registries that are each other's peers: a standby, and two regions."""

import asyncio

import pytest

from agent_reach import AgentRuntime, AsyncClient, Task
from agent_reach_registry import peers
from agent_reach_router import registry_watcher
from benchmarks.ports import free_port
from tests.router.tasks.stage import Gate, done, until

TTL_SEC = 1.5


@pytest.fixture
def pair(site):
    """Two registries with one list of peers, which names them both."""

    async def start(*regions, ttl_sec=90):
        both = [site.service("registry"), site.service("registry")]
        for each, region in zip(both, regions or ["default"] * 2, strict=True):
            await each.start(peers=[peer.url for peer in both], region=region, ttl_sec=ttl_sec)
        return both

    return start


@pytest.fixture
def agent(site):
    """An SDK agent whose one skill answers with its name."""

    async def start(name, skill_id, *registries, **options):
        runtime = AgentRuntime(name, registry=[each.url for each in registries], **options)

        @runtime.skill(skill_id)
        async def answer() -> str:
            return name

        return await site.enter(runtime)

    return start


async def has_lease(site, registry, runtime):
    url = f"{registry.url}/v1/instances/{runtime.instance_id}/report"
    async with site.http.post(url, json={}) as reply:
        return reply.status != 404


async def lists(site, registry, *instances):
    async def is_so():
        return (await site.catalog(registry)).keys() == {each.instance_id for each in instances}

    await until(is_so)


async def is_drained(site, registry, instance, drained=True):
    async def is_so():
        listed = (await site.catalog(registry)).get(instance.instance_id)
        return listed and listed["drained"] == drained

    await until(is_so)


async def knows(site, router, count):
    async def is_so():
        async with site.http.get(f"{router.url}/metrics") as reply:
            return f"agent_reach_known_instances {count}.0" in await reply.text()

    await until(is_so)


async def test_peers_list_each_others_instances_until_they_leave(site, pair):
    one, two = await pair()
    at_one, at_two = site.agents(one), site.agents(two)
    first, second = await at_one.add("first"), await at_two.add("second")
    for registry in (one, two):
        await lists(site, registry, first, second)
    assert (await (await site.router(one)).api.run("second"))["state"] == "succeeded"

    await at_one.remove(first)
    for registry in (one, two):
        await lists(site, registry, second)


async def test_an_agent_is_routable_at_once_through_a_peer_in_its_region(site, monkeypatch):
    async def never(*_):
        pass

    monkeypatch.setattr(peers.Peers, "_keep_following", never)  # the news is always late
    monkeypatch.setattr(peers, "_CATCH_UP_SEC", 30)
    monkeypatch.setattr(registry_watcher, "_CATCH_UP_SEC", 30)
    one = await site.registry()
    router = await site.router(await site.registry(registry={"peers": [one.url]}))
    await site.agents(one).add("work")
    assert (await router.api.run("work"))["state"] == "succeeded"


async def test_an_instance_is_not_passed_on_by_a_third_registry(site):
    far = await site.registry()
    middle = await site.registry(registry={"peers": [far.url]})
    near = await site.registry(registry={"peers": [middle.url]})
    await lists(site, middle, distant := await site.agents(far).add("distant"))
    await lists(site, middle, distant, close := await site.agents(middle).add("close"))
    await lists(site, near, close)


async def test_agents_and_routers_move_to_the_standby_and_no_task_fails(site, pair, agent):
    first, standby = await pair(ttl_sec=TTL_SEC)
    worker = await agent("worker", "work", first, standby)
    router = await site.router(first, standby)
    assert not await has_lease(site, standby, worker)

    await first.stop()
    assert (await router.api.run("work"))["output"] == "worker"
    await until(lambda: has_lease(site, standby, worker))
    newcomer = await agent("newcomer", "greet", first, standby)
    assert (await router.api.run("greet"))["output"] == "newcomer"

    await first.start()  # its checkpoint still has the worker as its own
    await lists(site, first, worker, newcomer)
    await worker.__aexit__()
    for registry in (first, standby):
        await lists(site, registry, newcomer)


async def test_a_registry_that_goes_silent_is_left_too(site, pair, agent):
    first, standby = await pair(ttl_sec=TTL_SEC)
    wire = await site.wire(first.port)
    worker = await agent("worker", "work", wire, standby)
    router = await site.router(wire, standby)

    wire.cut()
    await until(lambda: has_lease(site, standby, worker))
    await agent("newcomer", "greet", standby)
    await knows(site, router, 2)
    assert [(await router.api.run(each))["state"] for each in ("work", "greet")] == [
        "succeeded"
    ] * 2


async def test_a_client_moves_along_its_routers(site):
    registry = await site.registry()
    await site.agents(registry).add("work")
    gone, there = await site.router(registry), await site.router(registry)
    await gone.stop()
    async with AsyncClient(f"{gone.url}/, {there.url}", retry_sec=0) as client:
        assert (await client.submit_task(Task(tags=["work"]))).state == "succeeded"


@pytest.mark.parametrize("kind", ["agents", "instances"])
async def test_drain_flags_pass_between_peers_and_the_latest_wins(site, pair, kind):
    one, two = await pair()
    worker = await site.agents(one).add("work")
    path = f"/v1/{kind}/{'work' if kind == 'agents' else worker.instance_id}"
    await lists(site, two, worker)

    await site.post(f"{two.url}{path}/drain")
    await is_drained(site, one, worker)
    assert (await (await site.router(one)).api.run("work"))["state"] == "unrouted"

    await two.stop()
    await site.post(f"{one.url}{path}/undrain")
    await two.start()
    for registry in (two, one):
        await is_drained(site, registry, worker, False)


async def test_a_peers_flag_for_an_agent_with_no_instances_outlasts_a_restart(site):
    one = await site.registry()
    at_one = site.agents(one)
    worker = await at_one.add("work")
    await site.post(f"{one.url}/v1/agents/work/drain")
    await at_one.remove(worker)
    two = await site.registry(registry={"peers": [one.url]})

    await until((two.data_dir / "registry.checkpoint").exists)
    await one.stop()
    await two.stop()
    await two.start()
    worker = await site.agents(two).add("work")
    assert (await site.catalog(two))[worker.instance_id]["drained"]


async def test_outcomes_reach_the_registry_that_has_the_lease_and_scores_come_back(site, pair):
    one, two = await pair()
    worker = await site.agents(one).add("work")
    await lists(site, two, worker)

    await site.post(f"{two.url}/v1/outcomes", {worker.instance_id: {"failed": 50}})

    async def is_marked_down():
        async with site.http.get(f"{two.url}/v1/snapshot") as reply:
            return (await reply.json())["scores"].get(worker.instance_id, [1, 1])[1] < 0.5

    await until(is_marked_down)


async def test_a_hop_crosses_regions_only_when_nothing_local_fits(site, pair):
    east, west = await pair("east", "west")
    gate, for_numbers = Gate(done("east")), {"input_schema": {"type": "number"}}
    local = await site.agents(east).add("work", gate, runtime={"max_concurrency": 1}, **for_numbers)
    remote = await site.agents(west).add("work", done("west"))
    await lists(site, east, local, remote)
    api = (await site.router(east)).api

    task_ids = [await api.start("work", payload=number) for number in range(5)]
    assert (await api.run("work", payload="no number"))["output"] == "west"
    gate.set()
    assert {(await api.final(each))["output"] for each in task_ids} == {"east"}

    await local.server.close()
    assert (await api.run("work", payload=1))["output"] == "west"


async def test_a_cut_between_regions_fails_no_local_task_and_the_catalogs_agree_again(site, agent):
    east, west = site.service("registry"), site.service("registry")
    to_east, to_west = await site.wire(east.port), await site.wire(west.port)
    await east.start(region="east", peers=[to_west.url], ttl_sec=TTL_SEC)
    await west.start(region="west", peers=[to_east.url], ttl_sec=TTL_SEC)
    to_rare = await site.wire(port := free_port())
    rare = await agent("rare", "rare", west, port=port, endpoint=to_rare.url)
    leaver = await agent("leaver", "leave", east)
    eastern, western = await agent("east", "work", east), await agent("west", "work", west)
    for registry in (east, west):
        await lists(site, registry, rare, leaver, eastern, western)
    apis = {"east": (await site.router(east)).api, "west": (await site.router(west)).api}
    assert (await apis["east"].run("rare"))["output"] == "rare"
    outputs, is_over = {"east": [], "west": []}, False

    async def keep_busy(region):
        while not is_over:
            outputs[region].append((await apis[region].run("work"))["output"])
            await asyncio.sleep(0.02)

    load = asyncio.gather(*map(keep_busy, apis))
    try:
        for wire in (to_east, to_west, to_rare):
            wire.cut()
        await leaver.__aexit__()
        joiner = await agent("joiner", "join", west)
        await site.post(f"{west.url}/v1/agents/joiner/drain")
        await lists(site, east, eastern)
        await lists(site, west, rare, western, joiner)

        for wire in (to_east, to_west, to_rare):
            await wire.mend()
        for registry in (east, west):
            await lists(site, registry, rare, eastern, western, joiner)
    finally:
        is_over = True
        await load
    assert await site.catalog(east) == await site.catalog(west)
    assert (await site.catalog(east))[joiner.instance_id]["drained"]
    assert {key: set(each) for key, each in outputs.items()} == {"east": {"east"}, "west": {"west"}}
    assert (await apis["east"].run("rare"))["output"] == "rare"


async def test_queued_tasks_outlast_a_registry_that_forgot_their_agent(site):
    """As after a cut in the network that lasted longer than the agent's lease."""
    registry = await site.registry(registry={"ttl_sec": 1})
    api = (await site.router(registry, router={"route_timeout_grace": 0.05})).api
    agents, gate = site.agents(registry), Gate()
    await agents.add("work", gate, runtime={"max_concurrency": 1})
    task_ids = [await api.start("work") for _ in range(3)]

    async def is_forgotten():
        return not await site.catalog(registry)

    await until(is_forgotten)
    await asyncio.sleep(0.3)
    gate.set()
    await agents.add("work")

    assert {(await api.final(each))["state"] for each in task_ids} == {"succeeded"}
