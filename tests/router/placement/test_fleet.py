"""A router's copy of the catalog, against the catalog itself."""

import asyncio
import sys

from hypothesis import given
from hypothesis import strategies as st

from agent_reach.net.remote import Remote
from agent_reach.protocol import codec
from agent_reach.testing import Cluster
from agent_reach_hosting.config import Config
from agent_reach_hosting.protocol.snapshot import Delta, Score, digests_of
from agent_reach_hosting.settings import Settings
from agent_reach_registry import drains
from agent_reach_registry.catalog import Catalog
from agent_reach_registry.registry import Registry
from agent_reach_registry.tag_index import having_all
from agent_reach_router.placement.fleet import Fleet
from agent_reach_router.registry_watcher import RegistryWatcher
from tests.hosting.wire import register, send
from tests.router.placement.fleets import SCHEMAS, TTL_SEC, delta, fleet_of, instance

names, agents = st.sampled_from("pqrs"), st.sampled_from("ab")
tags = st.lists(st.sampled_from(["red", "RED ", "blue", "x", "y"]), min_size=1, max_size=2)
instances = st.builds(
    instance,
    names,
    st.dictionaries(st.sampled_from("xy"), st.sampled_from(["any", "text", "number"]), min_size=1),
    agent_id=agents,
    tags=tags,
    endpoint=st.sampled_from("123"),
)
changes = st.one_of(
    st.tuples(st.just("put"), instances),
    st.tuples(st.just("put"), instances),
    st.tuples(st.just("remove"), names),
    st.tuples(st.just("drain"), agents, st.booleans()),
    st.tuples(st.just("rescore"), st.sampled_from([0.2, 0.7])),
)
batches = st.lists(st.lists(changes, min_size=1, max_size=4), min_size=1, max_size=8)


def publish(catalog, batch):
    for change in batch:
        match change:
            case "put", new:
                catalog.put(new, SCHEMAS)
            case "remove", name:
                catalog.remove(name)
            case "drain", agent_id, drained:
                catalog.drain(drains.agent_key(agent_id), drained=drained, now=1)
            case "rescore", health:
                catalog.publish()
                catalog.rescore(dict.fromkeys(catalog.snapshot.instances, Score(health)))
    catalog.publish()
    return catalog.snapshot


def has_all(wanted, *own):
    return {tag.strip().lower() for tag in wanted} <= {tag.strip().lower() for tag in own}


@given(batches, tags)
def test_the_tag_index_of_every_snapshot_agrees_with_a_full_scan(batches, wanted):
    catalog = Catalog()
    for snapshot in [publish(catalog, batch) for batch in batches]:  # read after the later writes
        assert having_all(snapshot.by_tag, wanted) == {
            name
            for name, each in snapshot.instances.items()
            if has_all(wanted, *each.manifest.tags, *(s.skill_id for s in each.manifest.skills))
        }
        used = {digest for each in snapshot.instances.values() for digest in digests_of(each)}
        assert snapshot.schemas.keys() == used


@given(batches, tags, st.randoms(use_true_random=False))
def test_a_fleet_equals_the_catalog_though_deltas_are_lost_late_or_repeated(
    batches, wanted, random
):
    async def follow(registry, fleet):
        sent = []
        for batch in batches:
            snapshot = publish(registry.catalog, batch)
            since = fleet.version if fleet.epoch and random.random() < 0.8 else None
            sent.append(codec.to_msgpack(await registry.delta(since, 0, for_peer=False)))
            if random.random() < 0.3:
                continue
            for packed in (random.choice(sent), sent[-1], random.choice(sent)):
                fleet.apply(codec.from_msgpack(packed, Delta), now=0)
            assert {key: (each.instance, each.score) for key, each in fleet.members.items()} == {
                key: (each, snapshot.scores.get(key, Score()))
                for key, each in snapshot.instances.items()
            }
            assert fleet._schemas.keys() == snapshot.schemas.keys()
            found = [offer for group in fleet.lookup(wanted) for offer in group.offers]
            assert sorted((each.instance_id, each.skill.skill_id) for each in found) == sorted(
                (name, skill.skill_id)
                for name, each in snapshot.instances.items()
                for skill in each.manifest.skills
                if has_all(wanted, *each.manifest.tags, skill.skill_id)
            )

    asyncio.run(follow(Registry(Config(Settings())), Fleet()))


def test_a_router_too_far_behind_for_a_delta_is_told_so():
    catalog = Catalog()
    for _ in range(1000):
        catalog.publish()
    assert catalog.snapshot.change_since(1) is None
    assert catalog.snapshot.change_since(990) is not None


def test_instances_that_a_restarted_registry_forgot_are_carried_for_one_ttl():
    fleet = fleet_of(*map(instance, ["returns", "replaced", "dead"]))
    fleet.apply(delta(epoch="second", version=0), now=100)
    assert fleet.members.keys() == {"returns", "replaced", "dead"}
    back = instance("returns"), instance("successor", endpoint="replaced")
    fleet.apply(delta(*back, epoch="second"), now=101)
    assert fleet.members.keys() == {"returns", "successor", "dead"}
    fleet.apply(delta(*back, epoch="third"), now=105)
    assert "dead" in fleet.members
    fleet.apply(delta(epoch="third", full=False), now=100 + TTL_SEC)
    assert fleet.members.keys() == {"returns", "successor"}


def test_a_schema_that_this_router_cannot_compile_costs_only_its_own_skill():
    fleet = fleet_of(instance("a", {"broken": "bad", "fine": "text"}), instance("b"))
    assert set(fleet.tags) == {"fine", "work"}


async def known_after_a_start(cluster, data_dir):
    registry = RegistryWatcher(Remote("registry", cluster.registry_url, ""), data_dir, lambda: None)
    await registry.start()
    await registry.close()
    return registry.fleet.members.keys()


async def test_a_restarted_router_forgets_who_left_while_it_was_down(cluster, tmp_path):
    for name in ("stays", "leaves"):
        register(cluster, instance_id=name)
    assert await known_after_a_start(cluster, tmp_path) == {"stays", "leaves"}
    send(cluster.registry_url, "DELETE", "/v1/instances/leaves")
    assert await known_after_a_start(cluster, tmp_path) == {"stays"}


def test_a_restarted_router_goes_on_carrying_what_a_wiped_registry_forgot(tmp_path):
    with Cluster() as first:
        register(first, instance_id="forgotten")
        asyncio.run(known_after_a_start(first, tmp_path))
    with Cluster() as wiped:
        register(wiped, instance_id="new")
        for _ in range(2):
            assert asyncio.run(known_after_a_start(wiped, tmp_path)) == {"forgotten", "new"}


def test_an_instance_that_has_left_is_freed_without_the_cycle_collector():
    fleet = fleet_of(instance("leaver"))
    offer = fleet.members["leaver"].offers["work"]
    bystander = object()

    fleet.apply(delta(version=2), now=1)
    fleet.forget_losses(before=2)

    assert sys.getrefcount(offer) == sys.getrefcount(bystander)
