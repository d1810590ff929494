"""A click decides only what was read, and a deliberate one works at once."""

import re
import threading
import time
from dataclasses import dataclass
from typing import Annotated, Literal

import jwt
import pytest
from msgspec import Meta
from playwright.sync_api import expect

from agent_reach import Hop, Task
from agent_reach.testing import Cluster
from benchmarks.office import token_of
from benchmarks.processes import wait_until
from tests.hosting.wire import register, send
from tests.registry.console.test_browser import complaints, page, tab, updates_to, visit

__all__ = ["complaints", "page", "tab"]

IGNORED = "ignored"


@pytest.fixture
def posts(page):
    """The actions that the page has sent. Its clock stands still, so no test is in a race."""

    def note(request):
        if request.method == "POST":
            sent.append(request.url.rpartition("/")[2])

    sent = []
    page.set_viewport_size({"width": 1280, "height": 1600})
    page.mouse.move(0, 0)
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)
    page.on("request", note)
    yield sent
    page.remove_listener("request", note)
    page.unroute_all(behavior="ignoreErrors")
    page.clock.resume()


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def card(page, text):
    return page.locator("article", has_text=text)


def aim(page, target):
    box = target.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    return box


def click(page, count=1):
    """Wherever the pointer is. With a `count` of 2, the system takes it for a second click."""
    page.mouse.down(click_count=count)
    page.mouse.up(click_count=count)


def sent_by(page, posts):
    page.evaluate("fetch(document.querySelector('link').href).then(() => null)")  # after any POST
    return posts


def stays(target, box):
    return target.bounding_box() == pytest.approx(box, abs=1)


def deny(office, task):
    office.operator.deny(task.task_id, task.hold.hold_id)


def rewrite(page, old, new):
    """From now on the registry's pages say something else."""

    def answer(route):
        response = route.fetch()
        route.fulfill(response=response, body=response.text().replace(old, new))

    page.route(lambda url: url == page.url, answer)


@pytest.fixture
def running(office):
    """The id of a task that stays in its first hop."""
    gate = threading.Event()
    office.pace = lambda skill_id: gate.wait(60)
    yield office.report(wait=0).task_id
    gate.set()


@pytest.mark.parametrize("name", ["Approve", "Deny", "Retry"])
def test_no_later_click_in_the_same_place_decides_the_next_card(page, office, posts, name):
    for order in ("A-1", "B-9999"):
        (office.dead_letter if name == "Retry" else office.refund)(order)
    visit(page, office, "/inbox")
    second = card(page, "B-9999").bounding_box()
    aim(page, button(card(page, "A-1"), name))

    click(page)
    click(page, 2)
    expect(page.locator("section", has_text="B-9999").locator(".count")).to_have_text("1")
    for pause_ms in (0, 300, 900, 5_000, 40_000):
        page.clock.run_for(pause_ms)
        click(page)

    assert sent_by(page, posts) == [name.lower()]
    assert stays(card(page, "B-9999"), second)
    expect(card(page, "A-1")).to_have_attribute("data-gone", re.compile("."))


def test_a_deliberate_click_works_at_once_also_while_another_is_on_its_way(page, office, posts):
    tasks = [office.refund(order) for order in ("A-1", "B-2")]
    office.dead_letter()
    visit(page, office, "/inbox")
    held = []
    page.route(f"**/{tasks[0].task_id}/approve", lambda route: held.append(route))

    button(card(page, "A-1"), "Approve").click()
    button(card(page, "B-2"), "Approve").click()
    expect(page.locator("#notice")).to_have_text("Approved.")
    held[0].continue_()
    expect(page.locator("#approvals .count")).to_have_text("0")
    button(page, "Retry").click()

    assert sent_by(page, posts) == ["approve", "approve", "retry"]
    assert [office.client.wait(each.task_id).state for each in tasks] == ["succeeded"] * 2


def test_a_card_that_is_decided_elsewhere_keeps_its_place_until_nobody_aims(page, office, posts):
    first = office.refund("A-1")
    office.refund("B-9999")
    visit(page, office, "/inbox")
    second = card(page, "B-9999").bounding_box()
    aim(page, button(card(page, "A-1"), "Approve"))

    deny(office, first)
    updates_to(page, page.locator("#approvals .count"), "1")
    click(page)

    assert sent_by(page, posts) == []
    assert stays(card(page, "B-9999"), second)
    page.mouse.move(0, 0)
    page.clock.fast_forward(31_000)
    wait_until(lambda: page.clock.run_for(500) or not card(page, "A-1").count())


@pytest.mark.parametrize("height", [1400, 500])
def test_newcomers_above_leave_the_card_at_the_pointer_where_it_is(page, office, posts, height):
    page.set_viewport_size({"width": 1280, "height": height})
    office.dead_letter("Shipped")
    visit(page, office, "/inbox")
    retry = button(card(page, "Shipped"), "Retry")
    retry.scroll_into_view_if_needed()
    box = aim(page, retry)

    for make, text in ((office.refund, "B-9999"), (office.complaint, "My lawyer")):
        make(text)
        updates_to(page, page.locator("main"), text)
        assert stays(retry, box)
    click(page)

    assert sent_by(page, posts) == ["retry"]


def test_nor_does_a_banner_or_something_that_goes_from_above(page, office, posts, complaints):
    office.refund()
    visit(page, office, "/inbox")
    box = aim(page, button(page, "Approve"))

    page.context.set_offline(True)
    updates_to(page, page.locator("#stale"), "Not up to date")
    assert stays(button(page, "Approve"), box)
    page.context.set_offline(False)
    rewrite(page, '<div class="tiles">', '<div class="tiles" hidden>Gone')
    updates_to(page, page.locator(".tiles"), "Gone")

    assert stays(button(page, "Approve"), box)
    complaints[:] = (each for each in complaints if "ERR_INTERNET_DISCONNECTED" not in each)


@pytest.mark.parametrize("target", ["B-9999", "Shipped"], ids=["new", "moved"])
def test_a_click_just_after_an_update_is_refused_in_words(page, office, posts, target):
    office.dead_letter("Shipped")
    visit(page, office, "/inbox")
    office.refund("B-9999")
    updates_to(page, page.locator("main"), "B-9999")
    aim(page, card(page, target).locator("button.primary"))

    click(page)

    assert sent_by(page, posts) == []
    expect(page.locator("#notice")).to_contain_text(IGNORED)
    page.clock.run_for(1_500)
    click(page)
    assert len(sent_by(page, posts)) == 1


def test_a_card_that_changes_in_place_says_so_and_takes_no_click_at_first(page, office, posts):
    office.refund("A-1")
    visit(page, office, "/inbox")
    aim(page, button(page, "Approve"))

    rewrite(page, "129.5", "999.5")
    updates_to(page, page.locator("main"), "999.5")
    click(page)

    assert sent_by(page, posts) == []
    page.clock.run_for(5_000)
    expect(card(page, "A-1")).to_have_attribute("data-changed", "")


def test_a_tasks_next_hold_never_takes_the_place_of_the_one_that_was_read(page, office, posts):
    billing = office.cluster.agent("billing", token=token_of("billing"))
    billing.skill("pay_out", approval_required=True)(
        lambda hop: hop.reach("payments", "pay_out", {"amount": 9999}).state
    )
    task = office.client.submit_task(Task(skill_id="pay_out"))
    visit(page, office, f"/tasks/{task.task_id}")
    box = aim(page, button(page, "Approve"))

    office.operator.approve(task.task_id, task.hold.hold_id)
    updates_to(page, page.locator("article"), "payments")
    for pause_ms in (0, 5_000):
        page.clock.run_for(pause_ms)
        click(page)

    assert sent_by(page, posts) == []
    assert card(page, "payments").bounding_box()["y"] > box["y"]


@pytest.mark.parametrize(
    ("name", "then"), [("Pause", "Resume"), ("Drain", "Undrain"), ("Drain agent", "Undrain agent")]
)
def test_a_slow_double_click_does_not_undo_itself(page, office, posts, running, name, then):
    visit(page, office, f"/tasks/{running}" if name == "Pause" else "/agents/mailer")
    aim(page, button(page, name))

    click(page)
    expect(button(page, then)).to_be_visible()
    for pause_ms in (0, 900, 900):
        page.clock.run_for(pause_ms)
        click(page)
        expect(page.locator("#notice")).to_contain_text(IGNORED)
    page.clock.run_for(3_000)
    click(page, 2)

    assert len(sent_by(page, posts)) == 1
    click(page)
    expect(button(page, name)).to_be_visible()


def test_enter_acts_once_however_long_or_often_it_is_pressed(page, office, posts):
    letter = office.dead_letter()
    office.outside.is_down = True  # so the card comes back, with the same button
    visit(page, office, "/inbox")
    button(page, "Retry").focus()

    page.keyboard.press("Enter")
    expect(page.locator("#notice")).not_to_be_empty()
    page.keyboard.down("Enter")
    assert sent_by(page, posts) == ["retry"]
    page.clock.run_for(5_000)
    page.keyboard.down("Enter")  # still held, so a repeat
    page.keyboard.up("Enter")

    assert sent_by(page, posts) == ["retry"]
    assert len(office.operator.get_call(letter.call_id).interventions) == 1


def test_run_now_acts_once_while_the_next_page_is_on_its_way(page, office, posts):
    visit(page, office, "/schedules")
    # A navigation that ends in 204 leaves the page as it is, as one that takes long does.
    page.route("**/tasks/*", lambda route: route.fulfill(status=204))
    aim(page, button(page, "Run now"))

    with page.expect_response(lambda response: response.status == 204):
        click(page)
    page.clock.run_for(2_500)
    click(page)

    assert sent_by(page, posts) == ["run"]


def test_the_page_that_an_action_leads_to_takes_no_click_at_first(page, office, posts, running):
    office.client.cancel(running)
    visit(page, office, f"/tasks/{running}")
    aim(page, button(page, "Retry"))

    click(page)
    expect(button(page, "Cancel task")).to_be_visible()
    page.wait_for_load_state()
    click(page)

    assert sent_by(page, posts) == ["retry"]


def test_the_row_of_a_replica_that_has_left_keeps_its_place(page, office, posts):
    token = token_of("mailer")
    for name in ("0-first", "0-second"):
        register(office.cluster, "mailer", instance_id=name, token=token)
    visit(page, office, "/agents/mailer")
    rows = page.locator("#replicas tbody tr")
    gone, after = (page.locator("#" + rows.nth(n).get_attribute("id")) for n in (0, 1))
    instance_id, box = gone.get_attribute("id").removeprefix("instance-"), after.bounding_box()
    aim(page, button(gone, "Drain"))

    send(office.cluster.registry_url, "DELETE", f"/v1/instances/{instance_id}", token=token)
    updates_to(page, page.locator("h2", has_text="Replicas"), "2")
    click(page)

    assert sent_by(page, posts) == []
    # It may have grown a line, as routers find that they cannot dial it.
    assert after.bounding_box()["y"] == pytest.approx(box["y"], abs=1)


def test_a_browser_signs_in_and_out_with_a_large_jwt(page):
    claims = {"iss": "i", "aud": "a", "sub": "ann", "exp": time.time() + 3600, "g": "g" * 11_800}
    issuer = {"issuer": "i", "audience": "a", "key": "k" * 32}
    with Cluster({"agents": [{"id": "ann", "roles": ["operator"]}], "jwt": issuer}) as cluster:
        page.goto(f"{cluster.registry_url}/tasks")
        page.get_by_label("Token").fill(jwt.encode(claims, "k" * 32))
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text("No tasks yet", timeout=15_000)
        button(page, "Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        assert [each["name"] for each in page.context.cookies()] == ["agent_reach_nonce"]
        page.goto("about:blank")


@dataclass
class Order:
    plan: Literal["team", "enterprise"]
    seats: Annotated[int, Meta(ge=1)]
    note: str = "none"


def test_a_form_outlasts_a_refusal_and_updates_and_answers_only_its_question(
    page, office, posts, complaints
):
    @office.cluster.agent("mailer", token=token_of("mailer")).skill
    def order(hop: Hop):
        return [hop.ask("What shall I order?", returns=Order), hop.ask("Sure?", returns=bool)]

    task_id = office.client.submit_task(Task(skill_id="order")).task_id
    visit(page, office, "/inbox")
    form = card(page, "What shall I order?")
    form.get_by_label("team").check()
    form.get_by_label("seats").fill("0")
    form.get_by_label("note").fill("by Friday")
    button(form, "Answer").click()
    expect(form.get_by_role("alert")).to_contain_text("/seats")
    assert "422" in complaints.pop()

    office.refund()
    updates_to(page, page.locator("#approvals"), "What would be sent")
    form.get_by_label("seats").fill("12")
    page.clock.run_for(2_000)
    aim(page, button(form, "Answer"))
    click(page)
    expect(page.locator("#notice")).to_have_text("Answered.")
    updates_to(page, page.locator("#questions"), "Sure?")
    card(page, "Sure?").get_by_label("No").check()
    aim(page, button(card(page, "Sure?"), "Answer"))
    click(page, 2)
    expect(page.locator("#notice")).to_contain_text(IGNORED)
    assert sent_by(page, posts) == ["answer", "answer"]

    page.clock.run_for(2_000)
    click(page)
    ordered = {"plan": "team", "seats": 12, "note": "by Friday"}
    assert office.client.wait(task_id).output == [ordered, False]
