from tests.router.flows.conftest import exits, gateway, outside, site  # noqa: F401 (fixtures)
from tests.router.tasks.conftest import agents, api  # noqa: F401 (fixtures)
