"""The services, with a wall clock that is off by the seconds in `clock`, beside the settings."""

import runpy
import sys
import time
from pathlib import Path

offset = Path(sys.argv[sys.argv.index("--config") + 1]).with_name("clock")
true_time = time.time
time.time = lambda: true_time() + float(offset.read_text())
time.time_ns = lambda: int(time.time() * 1e9)

runpy.run_module("agent_reach.server", run_name="__main__")
