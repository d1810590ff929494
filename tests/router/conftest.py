from tests.router.journal_faults import faults  # noqa: F401 (a fixture)
