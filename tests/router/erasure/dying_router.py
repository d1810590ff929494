"""A router that gets kill -9 just after each write that takes an erasure further: `CONFIG`."""

import os
import signal
import sys

import asyncpg  # noqa: F401 (once, for all lives)

import agent_reach_router.service  # noqa: F401
from agent_reach_cli.commands.serve import serve
from agent_reach_router.journal.journal import Journal

# Those that repeat say whether they have found anything to do.
FATAL = {"end_listing", "empty", "_remove_some", "release_erased", "end_emptying"}

write = Journal.write


async def write_and_die(journal, script, *subjects):
    result = await write(journal, script, *subjects)
    if script.__name__ in FATAL and result is not False:
        print("dying after", script.__name__, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    return result


def stop(*_):
    os.kill(child, signal.SIGKILL)
    sys.exit()


if __name__ == "__main__":
    Journal.write = write_and_die
    while child := os.fork():
        signal.signal(signal.SIGTERM, stop)
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
            sys.exit(1)
    serve(["--config", sys.argv[1], "--only", "router"])
