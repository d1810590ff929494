import contextlib
import time

import pytest

from agent_reach import Budget, Hop, RetryLater, Task
from agent_reach.testing import Cluster
from agent_reach_cli import demo_agents, demo_model
from agent_reach_hosting.protocol.spending import amount
from tests.cli.conftest import run
from tests.registry.console.visitor import Visitor

OPERATOR = {"id": "boss", "token": "boss", "roles": ["caller", "operator"]}
WORKER = {"id": "worker", "token": "worker", "allowed_targets": ["stand-in"], "budget": {"cost": 8}}


@pytest.fixture
def cluster():
    """Its provider turns the second request away."""
    with (
        demo_model.serving() as target,
        Cluster({"targets": [target], "agents": [OPERATOR, WORKER]}) as running,
    ):
        worker = running.agent("worker", token="worker")

        @worker.skill
        def spend(hop: Hop, cost: float | None) -> None:
            hop.add_usage(input_tokens=100, cost=cost, model="dear" if cost else "odd")

        @worker.skill
        async def write(hop: Hop) -> None:
            await demo_agents.complete(hop, "Say: <b>one</b>")
            with contextlib.suppress(RetryLater):
                await demo_agents.complete(hop, "Say: busy")
            await demo_agents.complete(hop, f"Say: {time.time_ns()}")
            if hop.attempt == 1:
                await demo_agents.complete(hop, "Say: last")
                raise RetryLater(0)

        yield running


@pytest.fixture
def visitor(cluster):
    return Visitor(cluster.registry_url, Authorization="Bearer boss")


@pytest.fixture
def cli(cluster):
    env = cluster.env | {"AGENT_REACH_TOKEN": "boss", "COLUMNS": "300"}
    return lambda *args, **options: " ".join(run(*args, env=env, **options).output.split())


def test_a_small_cost_never_reads_as_nothing():
    shown = [amount(each) for each in (None, 0, 0.0000042, 0.01234, 0.5, 1234.567)]
    assert shown == ["unknown", "0", "0.0000042", "0.0123", "0.50", "1,234.57"]


def test_spend_is_broken_down_and_an_unknown_price_is_not_zero(cluster, visitor, cli):
    assert "No model was used in the last 7 days" in visitor.get("/usage").text
    client = cluster.client("boss")
    for user, cost in [*((f"user-{n}", n / 10) for n in range(1, 10)), ("<i>kim", None)]:
        about = {"on_behalf_of": user, "labels": {"team": "red"}}
        client.submit_task(Task(skill_id="spend", payload={"cost": cost}, **about))

    page = visitor.get("/usage?last=24h").text
    assert "4.50 + unknown Model calls" in page and "leaves out 1 call with no price" in page
    assert "dear 0 900 4.50 odd 0 100 unknown" in page
    assert "user-2 0 100 0.20 The 8 that cost most" in page and "user-1" not in page
    assert "worker this day 4.50 of 8.00 no limit 56%" in page
    assert "<i>kim 0 0 100 0 0 unknown" in visitor.get("/usage?by=end_user").text
    assert "red 0 0 1,000 0 0 4.50 + unknown" in visitor.get("/usage?by=label&key=team").text
    assert "Its calls are under Usage" in visitor.get("/calls").text

    shown = cli("usage", "--by", "end-user,label:team", "--since", "1h", "-n", 1)
    assert "user-9 red 0 0 100 0 0 0.90 total 0 0 1,000 0 0 4.50 + unknown" in shown
    assert "No usage found" in cli("usage", "--until", "2d")
    assert "label:KEY" in cli("usage", "--by", "colour", code=2)


def test_a_timeline_shows_what_was_replayed_and_where_a_retry_diverged(visitor, cli):
    followed = cli("submit", "write", "--id", "t")
    page = visitor.get("/tasks/t")

    for shown in (followed, page.text):
        assert "parrot replayed" in shown and "stand-in answered HTTP 429" in shown
        assert "2 in, 1 out, cost 0.0003" in shown
        assert shown.count("No earlier attempt sent this request") == 1
    assert "5 paid, 1 replayed" in page.text
    assert "Say: <b>one</b>" in page.text
    whole = next(each for each in page.addresses("href") if "/events/" in each.path)
    assert b"Say: <b>one</b>" in visitor.get(whole).body


def test_a_task_that_spent_its_budget_is_retried_with_a_new_one(cluster, visitor, cli):
    limits = ("--budget-cost", 0.0001, "--budget-tasks", 3)
    shown = cli("submit", "write", "--id", "t", *limits, code=1)
    assert "parrot refused" in shown and "tasks retry t --budget-cost TOTAL" in shown
    shown = cli("tasks", "retry", "t", "--budget-cost", 0.0002, code=1)
    assert "budget cost 0.0002, 3 tasks, shared with its earlier tries" in shown

    client = cluster.client("boss")
    page = visitor.get(f"/tasks/{client.get_task('t').retried_as}")
    assert visitor.press(page, "retry", cost="much").status == 422
    page = visitor.press(page, "retry", cost="1", tokens="", tasks="")

    record = client.wait(page.url.name)
    assert (record.state, record.request.budget) == ("succeeded", Budget(cost=1))
