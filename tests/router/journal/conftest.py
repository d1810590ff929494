from tests.router.flows.conftest import exits, gateway, outside, site  # noqa: F401 (fixtures)
