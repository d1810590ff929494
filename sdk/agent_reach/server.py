"""`python -m agent_reach.server`, which is `agent-reach serve`."""

import sys
from importlib.util import find_spec

from agent_reach.protocol.errors import missing_services

if find_spec("agent_reach_cli") is None:
    sys.exit(f"Error: {missing_services().detail}")
else:
    from agent_reach_cli.commands.serve import serve

    serve(prog_name="python -m agent_reach.server")
