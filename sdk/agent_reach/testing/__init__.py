"""For tests: `FakeHop` runs a handler with no services, and `Cluster` runs the real ones."""

from agent_reach.testing.cluster import Cluster
from agent_reach.testing.fake_hop import FakeHop
from agent_reach.testing.script import NotScripted, Reply

__all__ = ["Cluster", "FakeHop", "NotScripted", "Reply"]
