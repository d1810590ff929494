"""Finding tasks and calls, in a browser."""

import json
import re
import threading
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from agent_reach import Task
from agent_reach_registry.console.filters import TasksQuery
from agent_reach_registry.console.gist import gist
from tests.registry.console.test_browser import complaints, page, tab, updates_to, visit
from tests.registry.console.test_clicks import button

__all__ = ["complaints", "page", "tab"]


def ask(office, text, **fields):
    return office.client.submit_task(Task(tags=["support"], payload={"text": text}, **fields))


def lost(office, order, **fields):
    """A task that no agent takes."""
    return office.client.submit_task(Task(tags=["ship"], payload={"order": order}, **fields))


def link(within, name):
    return within.get_by_role("link", name=name, exact=True)


def rows(page):
    return page.locator("#found tbody tr")


def lists(page, *records):
    ids = [f"task-{getattr(each, 'task_id', each)}" for each in records]
    expect(rows(page)).to_have_count(len(ids))
    assert rows(page).evaluate_all("rows => rows.map(each => each.id)") == ids


def press_filter(page):
    with page.expect_navigation():
        button(page, "Filter").click()


def test_one_customers_tasks_are_found_by_a_word_and_several_states(page, office):
    goal = {"goal": "Ship the anvils"}
    unrouted = lost(office, "ACME-7", on_behalf_of="kim", context=goal)
    held, answered = ask(office, "ACME's lawyer calls"), ask(office, "Hello from acme")
    lost(office, "Globex-1")
    visit(page, office, "/tasks")

    page.get_by_label("Search").fill("acme")
    press_filter(page)
    lists(page, answered, held, unrouted)
    page.get_by_label("Unrouted").check()
    page.get_by_label("Needs human").check()
    press_filter(page)
    page.goto(page.url)

    lists(page, held, unrouted)
    expect(page.get_by_label("Unrouted")).to_be_checked()
    for said in ("Ship the anvils", "order ACME-7", "for kim", "ship"):
        expect(rows(page).last).to_contain_text(said)
    expect(rows(page).last.locator(".bad").last).to_contain_text(unrouted.error.detail[:60])


def test_each_field_narrows_the_list_and_the_dates_are_in_utc(page, office):
    first = ask(office, "one", labels={"team": "sales"}, on_behalf_of="kim")
    second, report = ask(office, "two", session_id="chat"), office.report()
    [below] = office.operator.list_tasks(parent_task_id=report.task_id)
    in_a_minute = f"{datetime.now(UTC) + timedelta(minutes=2):%Y-%m-%dT%H:%M}"
    visit(page, office, "/tasks")

    for label, text, found in [
        ("Label, as key:value", "team:sales", [first]),
        ("End user", "kim", [first]),
        ("Session", "chat", [second]),
        ("From (UTC)", in_a_minute, []),
        ("Before (UTC)", in_a_minute, [below, report, second, first]),
        ("Tree of the task", report.task_id, [below, report]),
    ]:
        page.goto(page.url.partition("?")[0])
        page.get_by_text("Dates and more filters").click()
        page.get_by_label(label, exact=True).fill(text)
        press_filter(page)
        lists(page, *found)
        expect(page.get_by_label(label, exact=True)).to_have_value(text)
    expect(rows(page).first).to_contain_text("total 15860.5")
    expect(rows(page).first).to_contain_text(f"sub-task of …{report.task_id[-8:]}")


def test_a_refused_filter_stays_in_its_form(page, office, complaints):
    visit(page, office, "/tasks?q=acme&label=sales")
    expect(page.get_by_role("alert")).to_contain_text("key:value")
    expect(page.get_by_label("Search")).to_have_value("acme")
    visit(page, office, "/calls?since=2026-02-02T10:00&until=2026-02-02T11:00%2B02:00")
    expect(page.get_by_role("alert")).to_contain_text("must end after it begins")
    expect(page.get_by_label("Before (UTC)")).to_have_value("2026-02-02T09:00")
    complaints.clear()


def test_a_row_shows_a_pause_that_has_yet_to_take_effect(page, office):
    gate = threading.Event()
    office.pace = lambda skill_id: gate.wait(60)
    task_id = office.report(wait=0).task_id
    visit(page, office, "/tasks")
    try:
        updates_to(page, rows(page), "running")
        office.operator.pause(task_id)
        updates_to(page, rows(page), "pausing")
        office.operator.resume(task_id)
        page.reload()
        expect(rows(page)).not_to_contain_text("pausing")
    finally:
        gate.set()


def test_failures_are_grouped_by_cause_and_each_group_links_to_its_list(page, office):
    orders = [lost(office, f"A-{number}") for number in range(3)]
    office.report("legal")
    visit(page, office, "/tasks")
    link(page, "Failures by cause").click()

    expect(rows(page)).to_contain_text(["3 tasks", "KeyError"])
    link(page, "3 tasks").click()
    lists(page, *reversed(orders))


def test_previous_leads_back_through_tasks_and_through_the_inbox(page, office):
    held = [office.complaint(f"lawyer {number}") for number in range(52)]
    visit(page, office, "/tasks?state=needs_human")
    link(page, "Older").click()
    lists(page, held[1], held[0])
    link(page, "Previous").click()
    lists(page, *reversed(held[2:]))
    expect(link(page, "Previous")).to_have_count(0)

    visit(page, office, "/inbox")
    for name, first in [
        ("See the next ones", 20),
        ("Next page", 40),
        ("Previous", 20),
        ("Previous", 0),
    ]:
        link(page, name).click()
        expect(page.locator("article").first).to_contain_text(f'"lawyer {first}"')


def test_calls_are_found_grouped_and_exported_by_the_same_filters(page, office):
    wanted = office.dead_letter("For ACME")
    office.dead_letter("For Globex")
    office.client.reach("payments", "refund", {"order": "ACME-1"})
    visit(page, office, "/calls")
    link(page, "Failures by cause").click()
    link(page, "2 calls").click()
    expect(rows(page)).to_have_count(2)

    link(page, "Clear").click()
    page.get_by_label("Search").fill("acme")
    page.get_by_text("Dates and more filters").click()
    page.get_by_label("Action").fill("send")
    press_filter(page)
    expect(rows(page)).to_have_text([re.compile("subject For ACME")])
    with page.expect_download() as download:
        link(page, "Export JSON Lines").click()
    lines = download.value.path().read_text().splitlines()
    assert [json.loads(each)["call_id"] for each in lines] == [wanted.call_id]


def test_a_period_and_a_start_together_mean_the_later():
    now = datetime(2026, 3, 1, 12, tzinfo=UTC)
    for since, start in [("2026-03-01", "11:00"), ("2026-03-01T12:30+01:00", "11:30")]:
        search = TasksQuery(last="1h", since=since).search(now)
        assert search == {"since": f"2026-03-01T{start}:00+00:00"}


@pytest.mark.parametrize(
    ("payload", "q", "shown"),
    [
        ("just\ntext", None, [("", "just text")]),
        ({"a": {"b": [0, False, None]}}, None, [("b", "0"), ("b", "false")]),
        (
            {**dict.fromkeys("abcd", 1), "to": "ACME"},
            "acme",
            [("to", "ACME"), *zip("abc", "111", strict=True)],
        ),
        ({"text": "x" * 500 + " for ACME"}, "acme", [("text", "…xxxxxxx for ACME")]),
    ],
)
def test_a_row_shows_the_part_of_a_payload_that_was_searched_for(payload, q, shown):
    assert gist(payload, q) == shown
