"""Acting on many at once, and erasing, in a browser."""

import re
import threading

import pytest
from playwright.sync_api import expect

from agent_reach import Task
from benchmarks.office import token_of
from benchmarks.processes import wait_until
from tests.hosting.wire import send
from tests.registry.console.test_browser import complaints, page, tab, updates_to, visit
from tests.registry.console.test_clicks import button
from tests.registry.console.test_lists import ask, link, lists, lost, rows

__all__ = ["complaints", "page", "tab"]

SECRET = "Rosebud"


def jobs(office):
    reply = send(office.cluster.router_url, "GET", "/v1/bulk", token=token_of("on-call"))
    return reply.json["items"]


def start(page, name):
    button(page, name).click()
    page.wait_for_url(re.compile("/bulk/"))


def finishes(page):
    updates_to(page, page.locator(".heading"), "finished")


def hire_shipper(office, work=lambda: None):
    shipped = []

    @office.cluster.agent("portal", token=token_of("portal"), max_concurrency=2).skill
    def ship(order: str) -> None:
        work()
        shipped.append(order)

    return shipped


@pytest.fixture
def plain_page(tab):
    """Of a browser that runs no script."""
    context = tab.context.browser.new_context(java_script_enabled=False)
    yield context.new_page()
    context.close()


@pytest.mark.parametrize("browser", ["page", "plain_page"])
def test_a_filter_is_counted_then_retried_once_whatever_is_clicked(request, office, browser):
    page = request.getfixturevalue(browser)
    retried = lost(office, "ACME-0")
    for order in ("ACME-1", "ACME-2", "Globex-1"):
        lost(office, order)
    shipped = hire_shipper(office)
    office.client.retry(retried.task_id)
    visit(page, office, "/tasks?q=acme&last=1h")

    button(page, "Retry…").click()
    expect(page.locator("h1")).to_have_text("Retry 2 tasks?")
    expect(page.locator("#skipped")).to_contain_text("1 It has a retry.")
    office.client.submit_task(Task(tags=["other"], payload="ACME, after the count"))
    assert jobs(office) == []
    button(page, "Retry 2 tasks").dblclick()
    page.wait_for_url(re.compile("/bulk/"))
    expect(page.locator(".facts")).to_contain_text("on-call")
    page.reload()
    page.go_back()
    expect(page.locator("h1")).to_have_text("This has been started already")

    wait_until(lambda: len(shipped) == 3)
    assert sorted(shipped) == ["ACME-0", "ACME-1", "ACME-2"]
    assert [each["matched"] for each in jobs(office)] == [3]


def test_the_same_form_sent_again_with_another_note_starts_nothing(office, operator):
    office.dead_letter()
    count = operator.get("/confirm/calls?do=discard")
    first, second = (operator.press(count, "confirm/calls", note=each) for each in "ab")
    assert (second.url.path, len(jobs(office))) == (first.url.path, 1)
    assert "had been started already" in second.text


def test_ticked_rows_hold_still_and_only_they_are_cancelled(page, office):
    kept, *ticked = (office.refund(f"A-{number}") for number in range(3))
    visit(page, office, "/tasks?state=awaiting_approval")
    expect(button(page, "Retry…")).to_have_count(0)
    page.get_by_label("Tick all on this page").check()
    page.get_by_label(f"Tick {kept.task_id}").uncheck()
    expect(page.locator("#live")).to_have_text("Paused")
    expect(page.get_by_text("Those ticked")).to_be_visible()

    button(page, "Cancel…").click()
    start(page, "Cancel 2 tasks")
    finishes(page)

    states = [office.client.get_task(each.task_id).state for each in (kept, *ticked)]
    assert states == ["awaiting_approval", "cancelled", "cancelled"]


def test_thirty_dead_letters_take_one_go_and_arrive_in_order(page, office):
    subjects = [f"Letter {number}" for number in range(30)]
    for each in subjects:
        office.dead_letter(each)
    visit(page, office, "/inbox")

    button(page.locator("#dead-letters"), "Retry…").click()
    start(page, "Retry 30 calls")
    finishes(page)

    wait_until(lambda: len(office.outside.accepted) == 30)
    assert [body["subject"] for _, body in office.outside.accepted] == subjects


def test_a_retry_that_fails_again_is_not_shown_as_well_and_can_be_discarded(page, office):
    first, second = office.dead_letter(), office.dead_letter("Another")
    office.outside.is_down = True
    visit(page, office, "/calls")
    button(page, "Retry…").click()
    start(page, "Retry 2 calls")
    updates_to(page, page.locator("#again"), "In trouble again: 2 of the 2")
    updates_to(page, page.locator("#results"), "2 failed again")
    expect(page.locator("main .good")).to_have_count(0)

    link(page, "Inbox").click()
    page.get_by_label(f"Tick {second.call_id}").check()
    button(page, "Discard…").click()
    page.get_by_label("Note").fill("sent by post")
    start(page, "Discard 1 call")
    finishes(page)

    kept, gone = (office.operator.get_call(each.call_id) for each in (first, second))
    assert (kept.state, gone.state) == ("failed", "discarded")
    assert gone.interventions[-1].note.startswith("sent by post")
    link(page, "Bulk actions").click()
    expect(page.locator("#jobs tbody tr")).to_contain_text(["1 discarded", "2 failed again"])


def test_the_inbox_routes_all_again_and_refuses_a_mistyped_tag(page, office, complaints):
    held = [lost(office, order, on_unrouted="needs_human") for order in ("A-1", "A-2")]
    hire_shipper(office)
    visit(page, office, "/inbox")
    button(page, "Route again…").click()
    page.get_by_label("Other tags").fill("shp")
    button(page, "Route again: 2 tasks").click()
    expect(page.get_by_role("alert")).to_contain_text("shp")
    complaints.clear()

    page.get_by_label("Other tags").fill("ship")
    page.clock.run_for(2000)
    start(page, "Route again: 2 tasks")
    updates_to(page, page.locator("#items tbody tr").last, "succeeded")
    wait_until(
        lambda: {office.client.get_task(each.task_id).state for each in held} == {"succeeded"}
    )


def test_a_job_is_followed_live_and_stopped(page, office):
    for number in range(12):
        lost(office, f"A-{number}")
    gate = threading.Event()
    hire_shipper(office, lambda: gate.wait(60))
    visit(page, office, "/confirm/tasks?do=retry")
    try:
        start(page, "Retry 12 tasks")
        updates_to(page, page.locator("#items"), "The retry of")
        page.clock.run_for(2000)
        button(page, "Stop").click()
        updates_to(page, page.locator(".heading"), "stopped")
    finally:
        gate.set()

    [job] = jobs(office)
    assert (job["stopped_by"], job["pending"] > 0) == ("on-call", True)
    expect(page.locator("#outcomes")).to_contain_text(f"Not reached{job['pending']}")
    expect(button(page, "Stop")).to_have_count(0)


def erase(page, name):
    page.get_by_label("I know that this cannot be undone").check()
    button(page, name).click()
    page.wait_for_url(re.compile("/erasures/"))
    updates_to(page, page.locator(".heading .state"), "erased")


def test_a_tree_is_erased_from_its_page_and_every_page_says_so(page, office, complaints):
    failed = office.report(SECRET)
    retry = office.client.retry(failed.task_id)
    [below] = office.operator.list_tasks(parent_task_id=failed.task_id)
    [call] = office.operator.list_calls(task_id=failed.task_id)
    visit(page, office, f"/tasks/{below.task_id}")

    link(page, "Erase…").click()
    expect(page.locator("#erase")).to_contain_text("can only be erased with its whole tree")
    expect(page.locator("#extent")).to_contain_text("3 tasks and 1 call")
    expect(page.locator("#extent")).to_contain_text(retry.task_id)
    button(page, "Erase the tree").click()
    assert not office.operator.get_task(failed.task_id).erased
    erase(page, "Erase the tree")
    expect(page.locator(".facts")).to_contain_text("3 tasks and 1 call")
    page.go_back()
    expect(page.locator("h1")).to_have_text("This has been erased already")

    own = [f"/tasks/{each.task_id}" for each in (failed, retry, below)]
    for address in (*own, f"{own[0]}/timeline", f"/calls/{call.call_id}"):
        visit(page, office, address)
        expect(page.locator("#erased")).to_contain_text(re.compile("on-call had .* at .* UTC"))
        expect(page.locator("main").locator("button, #edit, #erase")).to_have_count(0)
        assert SECRET not in page.content()
    for address, count in [("/tasks", 3), ("/calls", 1)]:
        visit(page, office, address)
        expect(rows(page)).to_contain_text(["Erased by on-call"] * count)
    visit(page, office, "/tasks?view=causes")
    assert SECRET not in page.content()
    visit(page, office, f"/try?like={failed.task_id}")
    expect(page.get_by_role("alert")).to_contain_text("has been erased")
    complaints.clear()


def test_an_end_user_is_erased_for_the_one_caller_that_is_chosen(page, office):
    ask(office, SECRET, on_behalf_of="kim", session_id="chat")
    ask(office, f"{SECRET}, my lawyer", on_behalf_of="kim")
    ask(office, "Hello", on_behalf_of="lee")
    other = office.cluster.client(token_of("billing")).submit_task(
        Task(tags=["x"], on_behalf_of="kim")
    )
    visit(page, office, "/tasks")
    link(page, "kim").first.click()
    link(page, "Erase this end user…").click()
    link(page, "portal").click()

    expect(page.locator("#extent")).to_contain_text("2 tasks that portal has run")
    expect(page.locator("#erase")).to_contain_text("1 task still open will be cancelled")
    erase(page, "Erase the end user")

    assert "kim" not in page.url + page.locator("main").inner_text()
    visit(page, office, "/tasks?on_behalf_of=kim")
    lists(page, other)
    visit(page, office, "/tasks")
    expect(page.get_by_text("Erased by on-call")).to_have_count(2)
    assert SECRET not in page.content()


def test_an_erased_call_in_doubt_can_be_resolved_but_not_sent(page, office, monkeypatch):
    def hang_up(handler):
        handler.connection.close()

    task = ask(office, "Hello")
    monkeypatch.setattr(office.outside.RequestHandlerClass, "do_POST", hang_up)
    params = {"order": SECRET}
    call = office.client.reach("payments", "refund", params, task_id=task.task_id, check=False)
    office.client.erase(task.task_id)
    visit(page, office, "/inbox")

    card = page.locator(f"#dead-{call.call_id}")
    expect(card).to_contain_text("Erased by portal")
    expect(card.get_by_role("button")).to_have_text(
        ["Discard", "It did arrive", "It did not arrive"]
    )
    button(card, "It did arrive").click()
    expect(page.locator("#notice")).to_have_text("Resolved.")
    assert office.operator.get_call(call.call_id).effect == "applied"
