"""Whatever a decoder is fed, it gives a value or its one documented error."""

import contextlib
import json
import re
import time
import tracemalloc
from itertools import islice, pairwise
from types import SimpleNamespace

import msgpack
import pytest
import yaml

from agent_reach.caller import event_stream
from agent_reach.protocol import codec, frames
from agent_reach.protocol.errors import AgentReachError, InvalidRequest
from agent_reach.protocol.hops import Answer
from agent_reach.protocol.manifest import JsonSchema, Manifest
from agent_reach.protocol.names import moment
from agent_reach.protocol.tasks import Event, Task
from agent_reach_hosting import settings_file
from agent_reach_hosting.config import Config
from agent_reach_hosting.protocol.snapshot import Delta, check_schemas
from agent_reach_hosting.settings import Settings
from agent_reach_hosting.settings_file import SettingsError
from agent_reach_hosting.soft_state import _sealed
from agent_reach_registry.peer_view import PeerView
from agent_reach_registry.registry import Registry
from agent_reach_router.api import paging, timeline
from agent_reach_router.journal.pages import Position
from agent_reach_router.placement.fleet import Fleet
from tests.docs.test_pages import PAGES, blocks
from tests.hosting.wire import manifest, skill
from tests.system.trust.mutations import garbled, rounds, spoiled, warped

TASK = {"task_id": "t", "tags": ["a"], "payload": {"n": [1]}, "context": {"goal": "g"}}
BODIES = [
    (Task, TASK | {"timeout_sec": 1, "priority": 1}),
    (Manifest[JsonSchema], manifest("a", skill(avg_duration_sec=1), max_concurrency=2)),
    (Answer, {"status": "handoff", "output": 1, "next": {"tags": ["a"]}, "context": {}}),
]
INSTANCES = [
    {
        "instance_id": name,
        "region": "default",
        "manifest": manifest(name, skill(input_schema="in", output_schema="out"), tags=["t"]),
    }
    for name in "ab"
]
CHECKPOINT = {
    "instances": INSTANCES,
    "schemas": {"in": '{"type": "object", "required": ["n"]}', "out": "true"},
    "drain_flags": {"agent a": [1.0, True]},
}
SNAPSHOT = CHECKPOINT | {"epoch": "e", "version": 1, "full": True, "ttl_sec": 90}


def test_frames_come_out_as_they_went_in_or_raise_value_error():
    for rng in rounds(3000):
        sent = [[rng.randint(1, 10), "token", rng.randbytes(5)] for _ in range(rng.randint(1, 3))]
        whole = b"".join(frames.pack(*each) for each in sent)
        assert list(map(list, frames.unpack(whole))) == sent
        for message in (garbled(rng, whole), msgpack.packb(warped(rng, sent[0]))):
            with contextlib.suppress(ValueError):
                for frame in frames.unpack(message):
                    assert tuple(map(type, frame)) == (int, str, bytes)


def test_a_body_is_refused_or_can_be_written_as_json():
    for rng in rounds(3000):
        (kind, body), packed = rng.choice(BODIES), rng.random() < 0.5
        data = spoiled(rng, body, msgpack.packb if packed else codec.to_json)
        with contextlib.suppress(InvalidRequest):
            value = codec.parse(data, kind, 8, packed=packed)
            assert codec.from_json(codec.to_json(value), kind) == value


@pytest.mark.parametrize(
    "decode",
    [
        lambda data: list(frames.unpack(data)),
        lambda data: codec.parse(data, object, 128, packed=True),
        lambda data: codec.from_msgpack(data, Delta),
    ],
    ids=["frames", "body", "snapshot"],
)
def test_lengths_that_msgpack_only_claims_get_no_memory(decode):
    size = 20_000
    data = ((b"\xdc" + size.to_bytes(2)) * 500).ljust(size, b"\0")
    tracemalloc.start()
    try:
        with pytest.raises((ValueError, InvalidRequest)):
            decode(data)
        assert tracemalloc.get_traced_memory()[1] < 10 * size
    finally:
        tracemalloc.stop()


def test_a_snapshot_is_refused_whole_or_taken_in():
    for rng in rounds(1000):
        fleet, view = Fleet(), PeerView(0)
        later = SNAPSHOT | {"version": 2, "scores": {"a": [0.5, 1]}, "removed": ["b"]}
        for data in (spoiled(rng, each, msgpack.packb) for each in (SNAPSHOT, later)):
            try:
                delta = codec.from_msgpack(data, Delta)
            except ValueError:
                continue
            fleet.apply(delta, 0)
            with contextlib.suppress(ValueError):
                check_schemas(delta.instances, delta.schemas)
                view.apply(delta, 0)
            codec.from_msgpack(codec.to_msgpack(fleet.to_snapshot()), Delta)


async def test_a_registry_starts_on_any_checkpoint_but_a_newer_one(tmp_path):
    def restored(content):
        (tmp_path / "registry.checkpoint").write_bytes(content)
        registry = Registry(Config(Settings(data_dir=str(tmp_path))))
        registry.restore()
        return set(registry.catalog.snapshot.instances)

    good = _sealed(msgpack.packb([1, CHECKPOINT]))
    assert restored(good) == {"a", "b"}
    for rng in rounds(300):
        damaged = garbled(rng, good)
        assert damaged == good or restored(damaged) == set()
        try:
            restored(_sealed(spoiled(rng, [1, CHECKPOINT], msgpack.packb)))
        except AgentReachError as error:
            assert error.code == "newer_format"


def test_settings_are_taken_or_refused_with_the_place():
    """The seeds are the examples in the docs, so a new section is fuzzed once it is described."""
    examples = [each for page in PAGES for each in blocks(page, "yaml")]
    texts = [re.sub(r"\$\{(\w+)\}", r"value-of-\1", each).encode() for each in examples]
    seeds = [(text, yaml.safe_load(text)) for text in texts]
    for _, tree in seeds:  # or its mutations would all be refused for the same reason
        settings_file.parse(json.dumps(tree).encode(), "server.yaml", {})
    for rng in rounds(400):
        text, tree = rng.choice(seeds)
        content = (
            garbled(rng, text) if rng.random() < 0.3 else json.dumps(warped(rng, tree)).encode()
        )
        try:
            settings = settings_file.parse(content, "server.yaml", {})
        except SettingsError as error:
            assert error.detail.startswith("server.yaml")
            codec.to_json(error.to_problem())
        else:
            for schedule in settings.schedules:
                list(islice(schedule.due_after(time.time()), 2))


async def read_events(rng, stream):
    async def chunks():
        cuts = sorted(rng.choices(range(len(stream) + 1), k=5))
        for start, end in pairwise([0, *cuts, None]):
            yield stream[start:end]

    return [each async for each in event_stream._events(SimpleNamespace(iter_any=chunks))]


async def test_events_are_read_however_the_stream_is_cut():
    for rng in rounds(1000):
        data = warped(rng, {"text": "one\n\ndata: two\u2028", "n": [1]})
        events = [Event(seq, moment(0), "text", 1, 1, data) for seq in (1, 2)]
        stream = b":\n\n".join(map(timeline._frame, events))
        assert await read_events(rng, stream) == events
        with contextlib.suppress(AgentReachError):
            await read_events(rng, garbled(rng, stream))


def test_a_cursor_is_refused_or_names_a_position():
    for rng in rounds(2000):
        position = Position(rng.uniform(0, 2e9), "a_task:1")
        cursor = paging.cursor_of(position)
        assert paging.position_of(cursor) == position
        with contextlib.suppress(InvalidRequest):
            spoilt = garbled(rng, cursor.encode()).decode(errors="replace")
            if found := paging.position_of(spoilt):
                assert paging.position_of(paging.cursor_of(found)) == found
