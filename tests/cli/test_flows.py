import json
import re
from dataclasses import dataclass

import pytest
import yaml

from agent_reach_cli import shapes
from benchmarks.ports import free_port
from tests.cli.conftest import run

REFUND = {
    "id": "refund",
    "steps": [
        {"id": "assess", "tags": ["echo"], "compensate": {"tags": ["echo"]}},
        {"id": "note", "needs": ["assess"], "call": {"target": "bank", "action": "note"}},
        {"id": "extra", "needs": ["assess"], "when": "input.extra", "tags": ["echo"]},
        {"id": "share", "needs": ["note"], "tags": ["share"], "payload": "input"},
        {"id": "tell", "needs": ["share"], "tags": ["echo"], "approval_required": True},
    ],
}
SCHEDULES = [
    {"id": "leap", "cron": "0 2 29 2 *", "task": {"tags": ["echo"], "payload": 7}},
    {"id": "off", "cron": "* * * * *", "task": {"flow": "refund"}, "enabled": False},
]
pytestmark = pytest.mark.settings({"flows": [REFUND], "schedules": SCHEDULES})


@dataclass
class Assessment:
    amount: int
    eligible: bool


@pytest.fixture(autouse=True)
def _skills(worker):
    @worker.skill
    def share(among: int) -> float:
        return 10 / among

    @worker.skill
    def assess(order: str) -> Assessment:
        return Assessment(1, True)


def test_a_run_is_followed_to_its_hold_and_on_to_its_end(cli):
    held = cli("submit", "--flow", "refund", "-p", '{"among": 4}', "--id", "r", code=3)
    assert re.search(r"step +extra skipped", held.stderr)
    assert re.search(r"^tell +share +pending", cli("tasks", "show", "r").stdout, re.M)

    cli(*re.search(r"agent-reach (approve .*)", held.stderr)[1].split())

    assert json.loads(cli("tasks", "watch", "r").stdout) == {"extra": None, "tell": 2.5}
    assert re.search(r"^r +succeeded .* flow refund$", cli("tasks").stdout, re.M)


def test_one_command_shows_a_failed_step_its_traceback_and_what_was_undone(cli):
    cli("submit", "--flow", "refund", "-p", '{"among": 0}', "--id", "r", code=1)

    shown = cli("tasks", "show", "r").stdout

    table = shown.partition("\nSteps\n")[2].partition("\n\n")[0]
    assert re.findall(r"^(\w+) +(?:assess|note|share|-) +(\w+)", table, re.M) == [
        ("assess", "compensated"),
        ("note", "succeeded"),
        ("extra", "skipped"),
        ("share", "failed"),
        ("tell", "pending"),
    ]
    assert "return 10 / among" in shown
    assert shown.endswith("ZeroDivisionError: division by zero\n")


def test_a_schedule_is_listed_fired_and_shown(cli):
    assert re.search(r"^leap +0 2 29 2 \* UTC +in \w+ +never", cli("schedules").stdout, re.M)

    assert cli("schedules", "run", "leap").stdout == "7\n"

    listed = cli("schedules").stdout
    assert re.search(
        r"^leap .* ago +succeeded +echo\noff .* disabled .* flow refund$", listed, re.M
    )
    [task] = cli.json("tasks", "--schedule", "leap")
    assert (
        f"succeeded  {task['task_id']}: run by anonymous\n"
        in cli("schedules", "show", "leap").stdout
    )
    assert "schedule   leap" in cli("tasks", "show", task["task_id"]).stdout
    for verb in ("run", "show"):
        assert "no schedule 'lep'" in cli("schedules", verb, "lep", code=4).stderr


STEPS_AND_WARNINGS = [
    ({"tags": ["absent"]}, "no live skill fits absent"),
    ({"skill_id": "work"}, "no live skill fits work"),
    ({"tags": ["absent"], "fallback_tags": ["echo"]}, None),
    ({"intent": "anything at all"}, None),
    ({"tags": ["share"]}, "share requires among, which the output of first lacks"),
    ({"tags": ["share"], "needs": []}, "share requires among, which the input lacks"),
    ({"tags": ["work"]}, None),  # one of those skills takes it
    ({"tags": ["share"], "payload": "{among: steps.first.amount}"}, None),
    ({"tags": ["share"], "payload": "merge(input, context)"}, None),
    ({"tags": ["share"], "for_each": "context.list"}, None),
    (
        {"tags": ["share"], "payload": "{among: steps.first.amont}"},
        "share requires among, which `{among: steps.first.amont}` lacks",
    ),
    (
        {"call": {"target": "bank", "action": "pay", "params": "steps.first"}},
        "bank:pay requires iban, which `steps.first` lacks",
    ),
]


def flows_file(folder, *steps):
    pay = {"path": "/", "params_schema": {"required": ["amount", "iban"]}}
    flow = {"id": "f", "input_schema": {"properties": {"order": {}}}, "steps": list(steps)}
    bank = {"id": "bank", "base_url": "http://127.0.0.1:1", "actions": {"pay": pay}}
    (folder / "server.yaml").write_text(yaml.safe_dump({"targets": [bank], "flows": [flow]}))
    return folder / "server.yaml"


def test_check_warns_of_steps_that_plainly_cannot_work_and_of_no_others(cli, tmp_path):
    first = {"id": "first", "tags": ["assess"], "compensate": {"tags": ["count"]}}
    cases = list(enumerate(STEPS_AND_WARNINGS))
    steps = ({"id": f"s{n}", "needs": ["first"], **step} for n, (step, _) in cases)
    path = flows_file(tmp_path, first, *steps)

    assert cli.json("check", path)["warnings"] == [
        "flow f, step first, compensate: count requires text, which the step's output lacks",
        *(f"flow f, step s{n}: {warning}" for n, (_, warning) in cases if warning),
    ]
    assert "Warning: flow f, step s0: no live skill" in cli("check", path).stderr


def test_with_no_router_check_says_what_it_could_not_do(tmp_path):
    path = flows_file(tmp_path, {"id": "only", "tags": ["any"]})

    result = run("check", path, "--router", f"http://127.0.0.1:{free_port()}", "--json")

    [warning] = json.loads(result.stdout)["warnings"]
    assert "not compared with live skills" in warning


NODE = {"properties": {"next": {"$ref": "#/$defs/Node"}}}


@pytest.mark.parametrize(
    ("schemas", "expression", "lacks"),
    [
        ([{"properties": {"a": {}}}], "@", False),
        ([{"properties": {"a": {}}}], "{b: a}", True),
        ([{"properties": {"a": {"properties": {"b": {}}}}}], "a", True),
        ([{"$ref": "#/$defs/Node", "$defs": {"Node": NODE}}], "next.next | next", True),
        ([{"properties": {"a": {"$ref": "#"}}}], "a", False),
        ([{"properties": {"a": {"type": "object"}}}], "a", False),
        ([{"properties": {"a": NODE | {"additionalProperties": True}}}], "a", False),
        ([{"properties": {"a": NODE | {"anyOf": [{}]}}}], "a", False),
        ([{"properties": {"a": NODE | {"required": ["x"]}}}], "a", False),
        ([{"properties": {"a": NODE}}, {"properties": {"b": {}}}], "a", True),
        (
            [{"properties": {"a": NODE}}, {"properties": {"a": {"properties": {"x": {}}}}}],
            "a",
            False,
        ),
        ([{"properties": {"a": NODE}}, True], "a", False),
    ],
)
def test_a_field_is_lacking_only_when_nothing_leaves_room_for_it(schemas, expression, lacks):
    shape = shapes.of_expression(expression, shapes.of_any([*map(shapes.of_schema, schemas)]))

    assert shapes.lacking(shape, {"required": ["x"]}) == ["x"] * lacks
