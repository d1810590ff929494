import asyncio
import stat

import pytest

from agent_reach.protocol.errors import AgentReachError
from agent_reach.testing import Cluster
from agent_reach_hosting.soft_state import SoftStateFile
from tests.hosting.wire import beat, listed, register, route, skill


@pytest.fixture
def data_dir(tmp_path):
    """Left behind by services that knew one instance."""
    with Cluster({"data_dir": str(tmp_path / "data")}) as cluster:
        counted = skill(input_schema={"maximum": 2**70})
        register(cluster, "worker", counted, instance_id="i", auth_token="secret")
        route(cluster, tags=["work"])
    return tmp_path / "data"


def test_a_restarted_registry_knows_its_instances_and_their_schemas(data_dir):
    with Cluster({"data_dir": str(data_dir)}) as cluster:
        assert beat(cluster, "i").status == 204
        assert route(cluster, tags=["work"], payload=2**70)["state"] == "routed"
        assert route(cluster, tags=["work"], payload=2**70 + 1)["state"] == "unrouted"


def test_saved_files_are_for_their_owner_only(data_dir):
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in data_dir.iterdir()}
    assert {"registry.checkpoint", "router.snapshot", "journal.sqlite"} <= modes.keys()
    assert set(modes.values()) == {0o600}
    assert stat.S_IMODE(data_dir.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    "damage",
    [
        lambda saved: b"",
        lambda saved: saved[: len(saved) // 2],
        lambda saved: saved.replace(b'{"maximum"', b'?"maximum"'),
        lambda saved: saved[:1] + b"\x09" + saved[2:],
    ],
    ids=["empty", "cut short", "one byte of a schema", "the byte of the format"],
)
def test_damaged_files_are_set_aside_with_a_warning(data_dir, damage, caplog):
    for path in (data_dir / "registry.checkpoint", data_dir / "router.snapshot"):
        path.write_bytes(damage(path.read_bytes()))
    with Cluster({"data_dir": str(data_dir)}) as cluster:
        assert listed(cluster) == {}
        register(cluster, instance_id="new")
        assert route(cluster, tags=["work"])["instance_id"] == "new"
    assert caplog.text.count("file_ignored") == 2


def test_a_checkpoint_of_a_newer_format_stops_the_start_and_is_left_alone(tmp_path):
    path = tmp_path / "registry.checkpoint"
    newer = SoftStateFile(path, 99, str, lambda: "from the future")
    newer.touch()
    asyncio.run(newer.save())
    saved = path.read_bytes()
    with pytest.raises(AgentReachError, match="format 99, which needs a newer"):
        Cluster({"data_dir": str(tmp_path)}).__enter__()
    assert path.read_bytes() == saved
