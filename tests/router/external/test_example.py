import sys

from tests.docs.running import output_of


def test_one_timeline_runs_through_an_sdk_agent_an_a2a_agent_and_an_mcp_tool():
    assert output_of([sys.executable, "examples/external/trip.py"]).splitlines() == [
        "hop 1: front-desk runs understand",
        "hop 2: planner runs plan",
        "hop 2: comparing hotels",
        "hop 3: bookings runs book",
        "hop 3: asking the hotel",
        "The task succeeded: {'booked': '3 nights at Fjord View'}",
    ]
