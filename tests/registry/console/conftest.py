import pytest

from benchmarks.office import Office, token_of
from tests.registry.console.visitor import Visitor

OPERATOR = token_of("on-call")


@pytest.fixture
def office():
    with Office(guarded=True) as running:
        yield running


@pytest.fixture
def operator(office):
    visitor = Visitor(office.cluster.registry_url)
    visitor.sign_in(OPERATOR)
    return visitor


@pytest.fixture
def visitor(cluster):
    """At a cluster that has no identities."""
    return Visitor(cluster.registry_url)
