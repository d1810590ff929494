import contextlib
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from agent_reach.testing import Cluster
from benchmarks.ports import free_port
from benchmarks.processes import wait_until
from tests.hosting.wire import register, send, skill
from tests.registry.console.conftest import OPERATOR
from tests.registry.console.visitor import Visitor
from tests.router.gateway import test_approvers as approvers

expect.set_options(timeout=30_000)

NGINX = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t;
    scgi_temp_path t;
    server {{
        listen 127.0.0.1:{port};
        location /ops/reach/ {{
            proxy_pass {url}/;
            proxy_set_header Host $http_host;
            proxy_set_header X-Forwarded-Proto $scheme;
        }}
    }}
}}
"""


# Not for the session: Playwright's loop would be in the way of async tests.
@pytest.fixture(scope="module")
def tab(program):
    """One for all the tests, since a new tab costs as much as a test."""
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        tab.on("dialog", lambda dialog: dialog.accept())
        tab.clock.install()
        yield tab


@pytest.fixture
def complaints():
    """What the browser wrote to its console. A test that expects something there clears it."""
    found = []
    yield found
    assert found == []


@pytest.fixture
def page(tab, office, complaints):
    def note(message):
        complaints.append(str(message))

    tab.set_viewport_size({"width": 1280, "height": 720})
    tab.on("console", note)
    tab.on("pageerror", note)
    yield tab
    tab.context.set_offline(False)
    tab.goto("about:blank")
    tab.context.clear_cookies()
    tab.remove_listener("console", note)
    tab.remove_listener("pageerror", note)


@pytest.fixture
def proxy_url(program, office, tmp_path):
    port = free_port()
    (tmp_path / "nginx.conf").write_text(NGINX.format(port=port, url=office.cluster.registry_url))
    command = [program("nginx"), "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(command) as nginx:
        try:
            wait_until((tmp_path / "nginx.pid").exists)
            yield f"http://127.0.0.1:{port}/ops/reach/"
        finally:
            nginx.kill()


def visit(page, office, address):
    """With a session that was begun outside the browser."""
    visitor = Visitor(url := office.cluster.registry_url)
    visitor.sign_in(OPERATOR)
    page.context.add_cookies(
        [{"name": name, "value": each.value, "url": url} for name, each in visitor.cookies.items()]
    )
    page.goto(url + address)


def updates_to(page, locator, text):
    """Winds the page's clock on, so that the test need not wait for each refresh."""

    def shows_it():
        page.clock.run_for(100)
        return any(text in each for each in locator.all_text_contents())

    wait_until(shows_it, timeout=60, every=0)


def test_an_operator_behind_a_proxy_follows_a_task_approves_and_retries(page, office, proxy_url):
    gates = {"analyse": threading.Event(), "send": threading.Event()}
    office.pace = lambda skill_id: skill_id in gates and gates[skill_id].wait(60)
    office.report(wait=0)
    page.goto(proxy_url + "tasks")
    page.get_by_label("Token").fill(OPERATOR)
    page.keyboard.press("Enter")
    expect(page).to_have_url(proxy_url + "tasks")

    page.get_by_role("link", name="weekly-report").click()
    updates_to(page, page.locator("#hop-2-1"), "estimating Friday")
    page.locator("#hop-1-1 summary").click()
    gates["analyse"].set()
    updates_to(page, page.locator("#hop-4-1"), "running")
    gates["send"].set()
    updates_to(page, page.locator(".heading"), "succeeded")
    expect(page.locator("#hop-1-1-why")).to_be_visible()

    refund, letter = office.refund(), office.dead_letter()
    office.outside.accepted.clear()
    page.get_by_role("link", name="Inbox").click()
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("#notice")).to_have_text("Approved.")
    assert office.client.wait(refund.task_id).state == "succeeded"
    page.get_by_role("button", name="Retry").click()
    updates_to(page, page.locator("main"), "Nothing is waiting for you")
    assert office.client.get_call(letter.call_id, wait=30).state == "delivered"
    assert [path for path, _ in office.outside.accepted] == ["/refunds", "/messages"]

    cookies = {each["name"]: each["path"] for each in page.context.cookies()}
    assert cookies["agent_reach_session"] == "/ops/reach"
    page.get_by_role("button", name="Sign out").click()
    expect(page).to_have_url(proxy_url + "login")
    page.goto(proxy_url)
    expect(page.get_by_label("Token")).to_be_visible()


def test_the_failing_hop_and_its_traceback_are_one_click_from_the_list(page, office):
    office.report("legal")
    visit(page, office, "/tasks")
    page.get_by_role("link", name="weekly-report").click()
    expect(page.locator("#outcome")).to_contain_text("hop 4, send")
    expect(page.locator(".traceback:visible")).to_contain_text("KeyError: 'legal'")


def test_a_runs_graph_follows_its_steps_and_a_schedule_is_run_now(page, office):
    visit(page, office, f"/tasks/{office.close_week().task_id}")
    page.locator("#graph").get_by_role("link", name="check").click()
    expect(page.locator("#step-1-output")).to_be_visible()
    page.get_by_role("button", name="Approve").click()
    updates_to(page, page.locator("#box-2"), "compensated")

    page.get_by_role("link", name="Schedules").click()
    page.get_by_role("button", name="Run now").click()
    expect(page.locator("h1")).to_have_text("support")
    updates_to(page, page.locator(".heading"), "succeeded")


def test_a_decision_by_keyboard_survives_updates_and_a_refusal(page, office, complaints):
    task_id = office.complaint().task_id
    visit(page, office, "/inbox")
    for key in ("Tab", "Enter"):  # the link that skips to the content
        page.keyboard.press(key)
    output = page.get_by_role("textbox", name="Output")
    for _ in range(12):
        if not output.evaluate("field => field === document.activeElement"):
            page.keyboard.press("Tab")
    page.keyboard.type('"Call us')

    office.refund()
    updates_to(page, page.locator("#approvals"), "A-1042")
    expect(output).to_be_focused()
    for key in ("Tab", "Enter", "Tab", "Enter"):  # Enter in the note decides nothing
        page.keyboard.press(key)
    expect(page.get_by_role("alert")).to_contain_text("/output")
    expect(output).to_have_value('"Call us')
    assert ["422" in each for each in complaints] == [True]
    complaints.clear()

    for key in ("Shift+Tab", "Shift+Tab", "End", '"', "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert office.client.wait(task_id, timeout=30).output == "Call us"


def test_a_half_typed_note_outlasts_its_hold_and_its_session(page, office):
    task = office.refund()
    visit(page, office, "/inbox")
    page.get_by_label("Note").fill("checked with")
    office.operator.deny(task.task_id, task.hold.hold_id)
    updates_to(page, page.locator("main"), "Nothing is waiting for you")
    page.context.clear_cookies()
    updates_to(page, page.locator("#stale"), "Your sign-in has ended")
    expect(page.locator("article[data-gone]").get_by_label("Note")).to_have_value("checked with")


def test_a_page_says_when_it_is_out_of_date(page, office, complaints):
    visit(page, office, "/")
    page.context.set_offline(True)
    updates_to(page, page.locator("#stale"), "Not up to date")
    page.context.set_offline(False)
    send(office.cluster.registry_url, "POST", "/v1/agents/mailer/drain", token=OPERATOR)
    updates_to(page, page.locator("#agent-mailer"), "1 drained")
    expect(page.locator("#stale")).to_be_empty()
    complaints[:] = (each for each in complaints if "ERR_INTERNET_DISCONNECTED" not in each)


def test_every_page_fits_a_phone(page, office):
    long = "w" * 128
    register(office.cluster, "writer", skill(long, tags=[long]), token="token-of-writer")
    failed, letter = office.report(long), office.dead_letter(long)
    run = office.close_week()
    office.operator.run_schedule("leap-day")
    office.refund(long)
    office.complaint(f"lawyer {long}")
    page.set_viewport_size({"width": 360, "height": 740})
    visit(page, office, "/inbox")
    for address in (
        *("/", "/agents/writer", "/tasks", f"/tasks/{failed.task_id}", "/inbox", "/calls"),
        *(f"/calls/{letter.call_id}", "/map", "/try", "/schedules", f"/tasks/{run.task_id}"),
    ):
        page.goto(office.cluster.registry_url + address)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, address


def test_on_a_phone_an_approver_lowers_a_refund_and_can_open_nothing_else(tab):
    received = []

    class Billing(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(204)
            self.end_headers()

    with contextlib.ExitStack() as exits:
        billing = exits.enter_context(HTTPServer(("127.0.0.1", 0), Billing))
        threading.Thread(target=billing.serve_forever, args=[0.01], daemon=True).start()
        exits.callback(billing.shutdown)
        address = f"http://127.0.0.1:{billing.server_port}"
        target = {"id": "tickets", "base_url": address, "actions": approvers.ACTIONS}
        cluster = exits.enter_context(Cluster(approvers.SETTINGS | {"targets": [target]}))
        exits.callback(tab.context.clear_cookies)
        exits.callback(tab.goto, "about:blank")
        url, agent = cluster.registry_url, cluster.client("a")
        held = agent.reach("tickets", "refund", {"order": "A-1", "amount": 120}, task_id="t")
        other = agent.reach("tickets", "erase")

        tab.set_viewport_size({"width": 375, "height": 667})
        tab.goto(f"{url}/tasks")
        tab.get_by_label("Token").fill(approvers.dana_token())
        tab.keyboard.press("Enter")
        expect(tab).to_have_url(f"{url}/inbox")
        expect(tab.locator("article h3")).to_have_text(["tickets:refund"])
        expect(tab.locator("nav, main a")).to_have_count(0)
        assert tab.evaluate("document.documentElement.scrollWidth") <= 375
        amount, approve = tab.get_by_label("amount"), tab.get_by_role("button", name="Approve")
        expect(amount).to_have_value("120")

        amount.fill("900")
        approve.click()
        expect(tab.locator(".problem")).to_contain_text("maximum of 500")
        amount.fill("1.000")
        approve.click()
        expect(tab.locator(".problem")).to_contain_text("write 1000 or")
        amount.fill("80")
        approve.dblclick()
        expect(tab.locator("#notice")).to_contain_text("Sent with your changes")
        expect(amount).to_have_value("80")

        call = agent.get_call(held.call_id)
        assert received == [{"order": "A-1", "amount": 80}]
        assert (call.requested_params["amount"], call.params["amount"]) == (120, 80)
        assert [(each.by, each.action) for each in call.interventions] == [("dana", "approve")]
        for closed in ("tasks", "calls", f"calls/{other.call_id}", "agents/a", "map"):
            assert tab.goto(f"{url}/{closed}").status == 403
        tab.goto(url)
        expect(tab.locator("main")).to_contain_text("Nothing is waiting for you")

        operator = Visitor(url)
        operator.sign_in("boss")
        shown = operator.get(f"/calls/{held.call_id}").text
        assert all(each in shown for each in ('"amount": 80', '"amount": 120', "dana chose to"))


def test_an_uploaded_page_or_script_never_runs_under_the_pages_origin(page, office, complaints):
    script, operator = b"localStorage.ran = 'yes'", office.cluster.client(OPERATOR)
    svg = b'<svg xmlns="http://www.w3.org/2000/svg"><script>%b</script></svg>'
    visit(page, office, "/tasks")
    start = page.url

    for name, content in ("a.html", b"<script>%b</script>" % script), ("a.svg", svg % script):
        link = f"files/{operator.upload(content, name=name).id}"
        with page.expect_download() as saved:
            page.evaluate("link => { location = link }", link)
        assert (saved.value.suggested_filename, page.url) == (name, start)
        assert saved.value.path().read_bytes() == content

    load = """src => new Promise(done => document.head.append(Object.assign(
        document.createElement("script"),
        {src, onload: () => done("loaded"), onerror: () => done("refused")})))"""
    assert page.evaluate(load, f"files/{operator.upload(script, name='a.js').id}") == "refused"
    assert page.evaluate("localStorage.ran") is None
    assert any("MIME type" in each for each in complaints)  # the page's own policy allows it
    complaints.clear()
