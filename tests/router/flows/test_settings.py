import asyncio

import pytest
import yaml

from agent_reach import AsyncClient, Task
from agent_reach_hosting import settings_file
from agent_reach_hosting.settings_file import SettingsError
from benchmarks.processes import Deployment
from tests.router.flows.stage import step
from tests.router.tasks.stage import Gate, PlainAgents

TEMPLATE = """\
targets: [{id: billing, base_url: "http://127.0.0.1:1", actions: {create: {}}}]
flows:
  - id: plan
    steps:
      - {id: first, tags: [a]}
      - {id: other, tags: [a]}
      - {id: last, needs: [first], %s}
"""


@pytest.mark.parametrize(
    ("rest", "complaint"),
    [
        ("when: 'steps.first'", "needs tags"),
        ("tags: [a], call: {target: billing, action: create}", "this step is a call"),
        ("call: {target: biling}", "the nearest is 'billing'"),
        ("call: {target: billing}", "needs an action: create"),
        ("call: {target: billing, action: crate}", "the nearest is 'create'"),
        ("tags: [a], compensate: {call: {target: x}}", "no target 'x'"),
        ("tags: [a], when: 'steps.first.sum > 100'", "backticks"),
        ("tags: [a], when: 'steps.first.ok == true'", "no 'true' here"),
        ("tags: [a], payload: 'inputs.order'", "no 'inputs' here"),
        ("tags: [a], payload: 'item'", "no 'item' here"),
        ("tags: [a], payload: '{a: steps.frist[0].b}'", "the nearest is 'first'"),
        ("tags: [a], payload: 'length(steps.other.list[?a])'", "without waiting for it"),
        ("tags: [a], payload: 'steps.last'", "without waiting for it"),
        ("tags: [a], payload: 'size(input)'", "no function size()"),
        ("tags: [a], payload: 'length(input, input)'", "takes 1"),
        ("tags: [a], payload: {order: input.order}", "in quotes"),
        ("tags: [a], payload: '{order: '", "not valid JMESPath"),
        ("tags: [a], payload: 'input.order-id'", "double quotes"),
        ("tags: [a], payload: 'input.订单'", "double quotes"),
        ("tags: [a], payload: 'input.list[?ok == true]'", "backticks"),
        ("tags: [a], payload: '{a: &input}'", "only for a function"),
        ("ask: Why", "such as `question: …`"),
        ("ask: {question: 'Is {steps.other} right?'}", "without waiting for it"),
        ("ask: {question: 'Is {{input}} right?'}", "one pair of braces"),
        ("ask: {question: Why, schema: {type: text}}", "ask.schema"),
        ("ask: {question: Why}, tags: [a]", "tags: does not go with ask"),
        ("ask: {question: Why}, on_timeout: skip", "no 'skip' here"),
        ("receive: {signal: 'paid-{item}'}", "no 'item' here"),
        ("receive: {signal: a}, sleep: {duration_sec: 1}", "sleep: does not go with receive"),
        ("sleep: {}", "exactly one of duration_sec and until"),
        ("sleep: {duration_sec: 1h}", 'a number of seconds from 0 to 315360000, not "1h"'),
        ("sleep: {until: 2030-01-31}", "a time with its zone"),
        ("sleep: {until: tomorrow}", "no 'tomorrow' here"),
        ("sleep: {duration_sec: 1}, timeout_sec: 2", "does not go with sleep"),
        ("tags: [a], on_timeout: input", "only for a step that has ask or receive"),
    ],
)
def test_a_bad_step_is_refused_with_its_line(rest, complaint):
    with pytest.raises(SettingsError, match="line 7, step 'last'") as refusal:
        settings_file.parse((TEMPLATE % rest).encode(), "server.yaml", {})
    assert complaint in refusal.value.detail


@pytest.mark.parametrize(
    "expression",
    ["input.list[?n > `1`].name | [0]", "sort_by(input, &n)[:2]", "steps.*.id", "@", "steps.first"],
)
def test_names_below_the_top_are_the_users_own(expression):
    settings_file.parse((TEMPLATE % f"tags: [a], payload: '{expression}'").encode(), "", {})


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("id: first,", "id: first, needs: [last],", r"line 5.*first needs last needs first"),
        ("id: other,", "id: other, needs: [other],", r"line 6.*other needs other"),
        ("needs: [first]", "needs: [frist]", r"line 7.*no step 'frist'"),
        ("id: other", "id: first", r"line 6.*same id"),
    ],
)
def test_a_bad_graph_is_refused_with_its_line(old, new, complaint):
    with pytest.raises(SettingsError, match=complaint):
        settings_file.parse((TEMPLATE % "tags: [a]").replace(old, new).encode(), "", {})


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"cron": "0 25 * * *"}, "cron: bad hour"),
        ({"timezone": "Asia/Shangai"}, "the nearest is 'Asia/Shanghai'"),
        ({"task": {"flow": "plam"}}, "no flow 'plam'"),
        ({"task": {"tag": ["a"]}}, "unknown field `tag`"),
        ({"task": {"payload": 1}}, "needs tags"),
        ({"task": {"tags": ["a"], "flow": "a"}}, "needs tags"),
        ({"task": {"tags": ["a"], "context": {"goal": 1}}}, "task.context.goal"),
        ({"run_as": "ghost"}, "no identity 'ghost'"),
    ],
)
def test_a_bad_schedule_is_refused(change, complaint):
    schedule = {
        "id": "s",
        "cron": "0 2 * * *",
        "timezone": "asia/shanghai",
        "task": {"tags": ["a"]},
    }
    with pytest.raises(SettingsError, match=r"line \d+: schedules") as refusal:
        settings_file.parse(yaml.safe_dump({"schedules": [schedule | change]}).encode(), "", {})
    assert complaint in refusal.value.detail


async def test_a_run_keeps_its_definition_through_a_reload_and_a_restart(http, exits):
    flows = [{"id": "plan", "steps": [step("one"), step("old", "one", approval_required=True)]}]
    site = await asyncio.to_thread(exits.enter_context, Deployment({"flows": flows}))
    agents, gate = PlainAgents(http, site.registry_url), Gate()
    exits.push_async_callback(agents.close)
    await agents.add("one", gate), await agents.add("old"), await agents.add("new")
    client = await exits.enter_async_context(AsyncClient(site.router_url))
    before = await client.submit_task(Task(flow="plan"), wait=0)

    path = site.router.config_path
    path.write_text(path.read_text().replace("old", "new"))
    assert (await http.post(f"{site.router_url}/v1/admin/reload")).ok
    gate.set()
    held = await client.submit_task(before.request)
    site.router.kill()
    await asyncio.to_thread(site.router.start)
    await client.approve(held.task_id, held.hold.hold_id)

    assert [each.work for each in (await client.wait(held.task_id)).steps][1] == "task old"
    assert (await client.submit_task(Task(flow="plan"))).hold.pending["step_id"] == "new"
