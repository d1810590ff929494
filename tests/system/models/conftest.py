import os
from importlib.util import find_spec

import pytest


@pytest.fixture
def require():
    """A package that is missing skips the test, except in CI."""

    def check(name):
        if not find_spec(name):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")

    return check
