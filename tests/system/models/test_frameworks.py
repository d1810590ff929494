import pytest

from tests.system.models.offline import run_offline


@pytest.mark.timeout(240)  # a framework takes seconds to import, and each is started twice
@pytest.mark.parametrize(
    ("example", "package", "path", "is_streamed"),
    [
        ("openai_agent.py", "agents", "/v1/responses", False),
        ("pydantic_ai_agent.py", "pydantic_ai", "/v1/messages", True),
        ("langgraph_agent.py", "langchain_openai", "/v1/chat/completions", True),
    ],
)
@pytest.mark.long
def test_a_loop_killed_after_six_of_eight_model_calls_pays_for_eight_and_refunds_once(
    require, example, package, path, is_streamed
):
    require(package)

    assert run_offline("killed_agent", example) == {
        "state": "succeeded",
        "output": "reply 8",
        "deaths": [{"signal": 9, "after": 6}],
        "paid_for": [[path, is_streamed]] * 8,
        "metered": {"calls": 8, "replayed": 6, "output_tokens": 800},
        "refunds": [{"order": "17", "reason": "reply 3"}],
    }
