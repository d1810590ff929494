"""A router that gets kill -9 just after each commit that moves a task or ends a call: `CONFIG`.

Each life is a fork, which spares the time to start Python, and leaves a line in the log.
"""

import os
import signal
import sys

import asyncpg  # noqa: F401 (once, for all lives)

import agent_reach_router.service  # noqa: F401
from agent_reach_cli.commands.serve import serve
from agent_reach_router.journal.call_writes import CallChange
from agent_reach_router.journal.journal import Journal
from agent_reach_router.journal.task_writes import TaskChange

commit = Journal._commit


def is_fatal(pending):
    write = pending.item
    if isinstance(write, TaskChange):  # the caller's repeats are refused, and move nothing
        return pending.result.result() and {e.type for e in write.events} - {"taken_over"}
    return isinstance(write, CallChange) and write.row.state != "running"


async def commit_and_die(journal, groups):
    await commit(journal, groups)
    if any(is_fatal(each) for group in groups.values() for each in group):
        os.kill(os.getpid(), signal.SIGKILL)


def stop(*_):
    os.kill(child, signal.SIGKILL)
    sys.exit()


if __name__ == "__main__":
    Journal._commit = commit_and_die
    while child := os.fork():
        signal.signal(signal.SIGTERM, stop)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print("a life ended:", code, flush=True)
        if code != -signal.SIGKILL:  # a fault, which the next life would hide
            sys.exit(1)
    serve(["--config", sys.argv[1], "--only", "router"])
