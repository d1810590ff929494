import contextlib
import sqlite3
import subprocess
import sys

import pytest

from agent_reach import AgentReachError
from agent_reach.testing import Cluster
from agent_reach_router.journal.journal import open_database
from agent_reach_router.journal.script import Sql

AS_ON_WINDOWS = """
import platform, sys
platform.system = lambda: "Windows"
sys.modules.update(resource=None, uvloop=None, fcntl=None)
from agent_reach_cli import main
main()
"""


@pytest.mark.parametrize("command", ["serve", "demo"])
def test_windows_is_told_in_one_line_where_the_services_run(command, tmp_path):
    args = [sys.executable, "-c", AS_ON_WINDOWS, command]
    ended = subprocess.run(args, capture_output=True, text=True, cwd=tmp_path, timeout=60)
    assert ended.returncode
    [line] = ended.stderr.splitlines()
    assert "WSL" in line


def test_an_old_sqlite_stops_the_start(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(AgentReachError, match=r"needs 3\.35"), Cluster():
        pass


async def test_a_commit_asks_for_a_flush_of_the_drives_own_cache(tmp_path):
    def pragma():
        return (yield Sql("PRAGMA fullfsync"))

    async with contextlib.AsyncExitStack() as exits:
        database = open_database("sqlite", tmp_path, 5)
        exits.push_async_callback(database.close)
        assert await database.write(pragma(), []) == [(1,)]
