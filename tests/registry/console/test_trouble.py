"""Trouble comes first, and nothing is green that is not well. One office serves all the tests."""

import re
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from agent_reach import Handoff, Hop, Reject, Task
from agent_reach.testing import Cluster
from agent_reach_registry.console import inbox, page_request
from agent_reach_registry.console.outline import outline, starter
from benchmarks.office import Office, token_of
from benchmarks.ports import free_port
from benchmarks.processes import wait_until
from tests.hosting.wire import send
from tests.registry.console.conftest import OPERATOR
from tests.registry.console.test_browser import complaints, page, tab, visit
from tests.registry.console.test_clicks import button, card

__all__ = ["complaints", "page", "tab"]

NIGHTLY = {
    "id": "stuck",
    "cron": "* * * * * *",
    "timezone": "Asia/Tokyo",
    "task": {"tags": ["nobody"], "on_unrouted": "needs_human"},
}


class Answers(BaseHTTPRequestHandler):
    """With the status that ends the path."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(int(self.path[-3:]))
        self.end_headers()
        self.wfile.write(b"ask the administrator")


@pytest.fixture(scope="module")
def office():
    with Office(guarded=True) as running:
        yield running


@pytest.fixture(scope="module")
def answers_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Answers) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def shop(answers_url):
    """A cluster with no identities, whose targets fail in every way."""
    actions = {str(status): {"path": f"/{status}"} for status in (200, 401, 404, 429)}
    actions |= {f"held{n}": {"path": f"/{n}", "approval_required": True} for n in (200, 403)}
    up = {"base_url": answers_url, "actions": actions, "retry": {"max_attempts": 1}}
    down = up | {"base_url": f"http://127.0.0.1:{free_port()}"}
    targets = [
        *({"id": name, **up} for name in ("well", "spare", "locked", "desk")),
        *({"id": name, **down} for name in ("gone", "closed")),
        {"id": "tripped", "breaker": {"failures": 1, "cooldown_ms": 1}, **down},
        {"id": "covered", "fallback": "spare", **down},
    ]
    book = {"id": "book", "call": {"target": "desk", "action": "200"}}
    steps = [
        book | {"compensate": {"call": {"target": "desk", "action": "404"}}},
        {"id": "pay", "needs": ["book"], "call": {"target": "desk", "action": "held403"}},
        {"id": "mail", "needs": ["pay"], "call": {"target": "desk", "action": "200"}},
    ]
    flows = [{"id": "order", "steps": steps}]
    with Cluster({"targets": targets, "flows": flows, "schedules": [NIGHTLY]}) as cluster:
        yield cluster


def hire(office, agent_id="analyst"):
    return office.cluster.agent(agent_id, token=token_of(agent_id))


def press(page, within, name):
    """Without waiting for the guard against hasty clicks to lift by itself."""
    page.clock.run_for(2_000)
    button(within, name).click()


def forget_refusals(complaints):
    complaints[:] = (each for each in complaints if "Failed to load resource" not in each)


def test_who_did_what_is_in_plain_view_with_whole_notes(page, office):
    task, note = office.refund(), "The customer wrote twice. " * 20 + "So: no."
    office.operator.deny(task.task_id, task.hold.hold_id, note=note)
    retry = office.client.retry(task.task_id)
    office.client.cancel(retry.task_id)

    visit(page, office, f"/tasks/{task.task_id}")

    denial, again = (page.locator("#who-did-what li").nth(index) for index in (0, 1))
    expect(denial.get_by_text(note)).to_be_visible()
    expect(denial).to_contain_text("on-call denied")
    expect(again).to_contain_text(f"portal retried it as {retry.task_id}")


def test_a_warning_a_late_change_and_a_wiped_field_are_not_lost_in_the_noise(page, office):
    @hire(office).skill
    def chatter(hop: Hop) -> Handoff[dict]:
        hop.log("the disk is nearly full", level="warning")
        for number in range(150):
            hop.progress(number)
        changes = {"draft": "word " * 600 + "pay 9999", "account": None}
        return Handoff({"total": 1}, skill_id="check_totals", blockers=[], context=changes)

    context = {"draft": "word " * 600 + "pay 10", "account": "A-7"}
    context["collected"] = {"blockers": ["no figures"]}
    task = office.client.submit_task(Task(skill_id="chatter", context=context))

    visit(page, office, f"/tasks/{task.task_id}")
    page.get_by_text("dropped context").click()

    expect(page.locator("#hop-1-1-log").get_by_text("the disk is nearly full")).to_be_visible()
    expect(page.locator(".changes .dropped")).to_contain_text("/account A-7")
    expect(page.locator(".changes .cleared")).to_contain_text("no figures")
    expect(page.locator(".changes .replaced")).to_contain_text(re.compile(r"pay 10 → ….*pay 9999"))


def test_a_path_names_each_agent_that_had_a_hop(page, office):
    for agent_id in ("writer", "mailer"):

        @hire(office, agent_id).skill
        def front() -> None:
            raise Reject("not mine")

    task = office.client.submit_task(Task(skill_id="front"))

    visit(page, office, "/tasks")

    path = page.locator(f"#task-{task.task_id} .path > span")
    assert sorted(path.all_text_contents()) == ["mailer", "writer"]
    office.client.cancel(task.task_id)


def test_a_pending_pause_is_shown_and_the_paused_task_is_resumed_from_the_inbox(page, office):
    task = office.refund("P-1")
    office.operator.pause(task.task_id)
    visit(page, office, f"/tasks/{task.task_id}")
    expect(page.locator("#pause")).to_contain_text("on-call asked it to pause")

    office.operator.approve(task.task_id, task.hold.hold_id)
    visit(page, office, "/inbox")
    press(page, card(page.locator("#paused"), "P-1"), "Resume")

    assert office.client.wait(task.task_id).state == "succeeded"


def test_the_inbox_counts_all_and_begins_with_the_most_urgent(page, office, monkeypatch):
    monkeypatch.setattr(inbox, "_PER_QUEUE", 2)
    ids = [office.dead_letter(str(number)).call_id for number in range(3)]

    def listed():
        return page.locator("#dead-letters article").evaluate_all("all => all.map(it => it.id)")

    visit(page, office, "/inbox")
    expect(page.locator("#dead-letters .count")).to_have_text("3")
    assert listed() == [f"dead-{each}" for each in ids[:2]]
    page.get_by_role("link", name="See the next ones").click()
    page.wait_for_url(re.compile("cursor"))
    assert listed() == [f"dead-{ids[2]}"]


def test_a_mistyped_tag_is_refused_and_a_plain_sentence_is_an_answer(page, office, complaints):
    task_id = office.complaint("My lawyer is Ms Roe.").task_id
    visit(page, office, "/inbox")
    held = card(page, "Ms Roe")

    held.get_by_label("Route it again").check()
    held.get_by_label("Tags").fill("suport")
    press(page, held, "Resolve")
    expect(held.locator(".problem")).to_contain_text("did you mean 'support'?")
    held.get_by_label("Answer it myself").check()
    held.get_by_label("Output").fill("Please write to our counsel.")
    press(page, held, "Resolve")

    assert office.client.wait(task_id).output == "Please write to our counsel."
    forget_refusals(complaints)


@pytest.mark.parametrize(
    ("target", "action", "notice"),
    [
        ("desk", "held200", "Sent, and the target took it."),
        ("desk", "held403", "The target refused it, so nothing was done."),
        (
            "closed",
            "held200",
            "Approved, and the approval stands, but the call did not get through.",
        ),
        ("covered", "held200", "The target did not take it, but its fallback did."),
    ],
)
def test_a_notice_says_what_became_of_the_call(page, shop, target, action, notice):
    call = shop.client().reach(target, action, {}, wait=0, check=False)
    page.goto(f"{shop.registry_url}/calls/{call.call_id}")

    press(page, page, "Approve")

    expect(page.locator("#notice")).to_have_text(notice)


def test_a_target_that_is_down_is_listed_first_and_never_looks_well(page, shop):
    client = shop.client()
    for target, action in (("well", "200"), ("well", "404"), ("locked", "401"), ("covered", "200")):
        client.reach(target, action, {}, check=False)
    for target in ("tripped", "gone"):
        client.discard_call(client.reach(target, "200", {}, check=False).call_id)

    page.goto(f"{shop.registry_url}/calls")

    for target in ("locked", "covered", "tripped", "gone"):
        expect(page.locator(f"#target-{target}")).to_contain_text(
            re.compile(r"failing.*100%", re.S)
        )
        expect(page.locator(f"#target-{target} ~ #target-well")).to_be_visible()
    expect(page.locator("#target-tripped")).to_contain_text("half open")
    expect(page.locator("#target-locked")).to_contain_text("locked answered HTTP 401")
    expect(page.locator("#target-well")).to_contain_text("0% (0 of 2)and 1 refused")
    expect(page.locator("#targets .good")).to_have_count(0)


def test_a_failed_call_shows_its_reply_and_took_leaves_out_the_wait_for_a_person(page, shop):
    client = shop.client()
    call_id = client.reach("desk", "429", {}, check=False).call_id
    time.sleep(0.2)
    call = client.retry_call(call_id)
    assert call.took_ms == pytest.approx(sum(each.duration_ms for each in call.attempts))
    assert call.duration_ms - call.took_ms >= 200

    page.goto(f"{shop.registry_url}/calls/{call_id}")

    expect(page.get_by_text("ask the administrator")).to_be_visible()
    expect(page.locator(".facts")).to_contain_text("Waited for a person")


def test_a_step_says_that_it_awaits_approval_or_why_it_was_skipped(page, office):
    task = office.close_week()

    visit(page, office, f"/tasks/{task.task_id}")

    expect(page.locator("#box-4.warn")).to_contain_text("awaiting approval")
    expect(page.locator("#step-3 summary")).to_contain_text(
        "Its condition is false: !(steps.check)"
    )


def test_a_refused_undo_is_red_and_its_run_offers_no_retry(page, shop):
    client = shop.client()
    task = client.submit_task(Task(flow="order"))
    page.goto(f"{shop.registry_url}/tasks/{task.task_id}")
    expect(page.locator("#box-2.warn")).to_contain_text("awaiting approval")
    client.approve(task.task_id, task.hold.hold_id)
    wait_until(lambda: client.get_task(task.task_id).state == "needs_human")
    page.reload()
    expect(page.locator(".span", has_text="undo ·").locator(".state.bad")).to_have_text("refused")
    client.resolve(task.task_id, client.get_task(task.task_id).hold.hold_id, error="leave it")
    assert client.wait(task.task_id).error.code == "compensation_failed"

    page.reload()

    expect(page.locator("#box-1.bad")).to_be_visible()
    expect(page.locator("#box-3")).to_contain_text("not run")
    expect(page.locator("#outcome")).to_contain_text("It cannot be retried")
    expect(button(page, "Retry")).to_have_count(0)
    page.goto(f"{shop.registry_url}/tasks?id={task.task_id}")
    expect(page.locator("#found")).to_contain_text("not run")


def test_a_schedule_keeps_its_own_time_and_links_the_task_in_its_way(page, shop):
    def blocked():
        return [each for each in shop.client().list_schedules()[0].firings if each.blocked_by]

    blocker = wait_until(blocked, every=0.2)[0].blocked_by
    assert shop.client().list_schedules()[0].last.task_id == blocker

    page.goto(f"{shop.registry_url}/schedules")

    expect(page.locator(".facts")).to_contain_text("JST")
    expect(page.locator(".callout").get_by_role("link")).to_have_text(blocker)


def fill_in(page, text):
    page.get_by_label("Tags").fill("support")
    page.get_by_label("Payload").fill(f'{{"text": "{text}"}}')


def test_try_it_survives_back_and_the_end_of_a_sign_in(page, office, complaints):
    visit(page, office, "/try")
    fill_in(page, "Hello")
    press(page, page, "Explain the route")
    expect(page.locator("#answer")).to_contain_text("It would go to help-desk")
    page.locator("#answer").get_by_role("link").click()
    page.wait_for_url(re.compile("help-desk"))
    page.go_back()
    expect(page.get_by_label("Tags")).to_have_value("support")
    expect(page.get_by_label("Payload")).to_have_value('{"text": "Hello"}')

    page.context.clear_cookies()
    press(page, page, "Submit the task")
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="Sign in in a new tab").click()
    opened.value.get_by_label("Token").fill(OPERATOR)
    button(opened.value, "Sign in").click()
    expect(button(opened.value, "Sign out")).to_be_visible()
    opened.value.close()
    press(page, page, "Submit the task")

    page.wait_for_url(re.compile("/tasks/"))
    expect(page.locator("#output")).to_contain_text("Thank you for writing.")
    forget_refusals(complaints)


def test_a_router_that_hangs_may_have_the_task(page, monkeypatch, complaints):
    monkeypatch.setattr(page_request, "_ROUTER_TIMEOUT_SEC", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        urls = [f"http://127.0.0.1:{silent.getsockname()[1]}"]
        with Cluster({"registry": {"router_urls": urls}}) as cluster:
            page.goto(f"{cluster.registry_url}/try")
            task_id = page.locator("[name=task_id]").input_value()
            fill_in(page, "Hello")
            press(page, page, "Submit the task")
            expect(page.locator("#answer")).to_contain_text("The task may be running")
            expect(page.locator("[name=task_id]")).to_have_value(task_id)

            silent.close()
            press(page, page, "Submit the task")
            expect(page.locator("#answer")).to_contain_text("No router is answering")
    forget_refusals(complaints)


def test_a_task_is_edited_and_sent_again_with_all_that_it_asked_for(page, office):
    asked = Task(tags=["support"], payload={"txet": "Hi"}, labels={"customer": "ACME"}, priority=3)
    visit(page, office, f"/tasks/{office.client.submit_task(asked).task_id}")

    page.get_by_role("link", name="Edit and send again").click()
    expect(page.get_by_label("Payload")).to_have_value(re.compile("txet"))
    page.get_by_label("Payload").fill('{"text": "Hi"}')
    press(page, page, "Submit the task")

    page.wait_for_url(re.compile("/tasks/"))
    task = office.operator.wait(re.search(r"/tasks/(\w+)", page.url)[1])
    assert (task.state, task.request.labels, task.request.priority) == (
        "succeeded",
        asked.labels,
        3,
    )


def test_the_empty_fleets_snippet_has_the_addresses_and_the_token(page):
    identity = {"id": "on-call", "token": OPERATOR, "roles": ["operator"]}
    with Cluster({"agents": [identity]}) as cluster:
        page.goto(cluster.registry_url)
        page.get_by_label("Token").fill(OPERATOR)
        button(page, "Sign in").click()

        snippet = page.locator("#agents pre")
        expect(snippet).to_contain_text(f'registry="{cluster.registry_url}"')
        expect(snippet).to_contain_text(f'router="{cluster.router_url}"')
        expect(snippet).to_contain_text("token=")
        button(page, "Live").click()  # so that it asks no more of this cluster


def test_a_mistyped_address_gets_a_page_and_a_program_gets_json(page, office, complaints):
    visit(page, office, "/inbx/1")

    expect(page.get_by_role("heading")).to_have_text("Not found")
    expect(page.get_by_role("link", name="Inbox")).to_be_visible()
    assert b'"not_found"' in send(office.cluster.registry_url, "GET", "/inbx").body
    forget_refusals(complaints)


@pytest.mark.parametrize(
    ("rest", "shown"),
    [
        ({"items": False}, "[integer, string]"),
        ({"maxItems": 2}, "[integer, string]"),
        ({}, "[integer, string, …]"),
    ],
)
def test_a_tuple_reads_as_its_items(rest, shown):
    schema = {"type": "array", "prefixItems": [{"type": "integer"}, {"type": "string"}], **rest}
    assert (outline(schema)[0].type, starter(schema)) == (shown, [0, ""])
