from tests.tasks.conftest import agents, api, router, routers_journal  # noqa: F401 (fixtures)
