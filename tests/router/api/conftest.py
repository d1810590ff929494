from tests.router.tasks.conftest import agents, api, router, routers_journal  # noqa: F401

# isort: split
from tests.router.gateway.conftest import exits, gateway, outside  # noqa: F401
