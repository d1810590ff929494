"""What an intent decides, and what it does not."""

import pytest

from agent_reach.testing import Cluster
from tests.hosting.wire import register, route, skill

REFUND = skill("refund", description="Give the money back for an order", tags=["shop"])
TRACK = skill("track", description="Say where a parcel is", tags=["shop"])


@pytest.fixture(scope="module")
def shop():
    with Cluster() as cluster:
        register(cluster, "clerk", REFUND, TRACK)
        yield cluster


@pytest.mark.parametrize("tags", [[], ["shop"], ["unknown"]])
def test_an_intent_stands_in_for_tags_or_breaks_their_tie(shop, tags):
    for intent, skill_id in (("I want my money back", "refund"), ("where's my parcel?", "track")):
        decision = route(shop, intent=intent, tags=tags)
        assert (decision["skill_id"], decision["matched_by"]) == (skill_id, "lexical")
