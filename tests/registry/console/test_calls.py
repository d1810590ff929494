"""Deciding calls in a real browser."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml
from playwright.sync_api import expect

from agent_reach import AgentRuntime, Client, Hop, Task
from benchmarks.processes import Deployment
from tests.registry.console.test_browser import tab  # noqa: F401 (a fixture)


class Tickets(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.seen.append(f"{self.command} {self.path}")
        self.send_response_only(500 if self.path == "/flaky" else 204)
        self.end_headers()

    do_DELETE = do_POST


@pytest.fixture(scope="module")
def running():
    with ThreadingHTTPServer(("127.0.0.1", 0), Tickets) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        remove = {"method": "DELETE", "path": "/tickets/{id}", "approval_required": True}
        actions = {"remove": remove, "create": {"path": "/tickets"}, "flaky": {"path": "/flaky"}}
        targets = [
            {"id": "tickets", "base_url": url, "actions": actions, "fallback": "spare"},
            {"id": "spare", "base_url": f"{url}/spare", "actions": actions},
        ]
        with Deployment({"targets": targets}) as site:
            site.server, site.client = server, Client(site.router_url)
            yield site
        server.shutdown()


@pytest.fixture
def site(running):
    running.server.seen = []
    return running


def test_what_a_card_shows_is_what_is_sent(tab, site):  # noqa: F811
    site.client.reach("tickets", "remove", {"id": 7, "permanent": True})
    tab.goto(f"{site.registry_url}/inbox")
    expect(tab.locator("article")).to_contain_text("DELETE /tickets/7?permanent=true")
    expect(tab.locator("article")).to_contain_text("DELETE /spare/tickets/7?permanent=true")

    settings = yaml.safe_load(site.router.config_path.read_text())
    settings["targets"][0]["actions"]["remove"]["path"] = "/customers/{id}"
    site.router.config_path.write_text(yaml.safe_dump(settings))
    assert tab.request.post(f"{site.router_url}/v1/admin/reload").ok
    tab.get_by_role("button", name="Approve").click()

    expect(tab.locator("#notice")).to_contain_text("held again")
    assert site.server.seen == []
    tab.reload()
    expect(tab.locator("article")).to_contain_text("DELETE /customers/7?permanent=true")
    tab.get_by_role("button", name="Approve").click()
    expect(tab.locator("#notice")).to_contain_text("the target took it")
    assert site.server.seen == ["DELETE /customers/7?permanent=true"]


def test_it_did_arrive(tab, site):  # noqa: F811
    lost = site.client.reach("tickets", "flaky", request_id="r", check=False)
    tab.goto(f"{site.registry_url}/calls/{lost.call_id}")

    tab.get_by_label("Result").fill('{"number": 7}')
    tab.get_by_role("button", name="It did arrive").click()

    expect(tab.locator("#history")).to_contain_text("found that it did arrive")
    assert site.client.reach("tickets", "flaky", request_id="r").data == {"number": 7}
    assert site.server.seen == ["POST /flaky"]


@pytest.mark.parametrize("where", ["inbox", "task"])
def test_same_as_this_one(tab, site, where):  # noqa: F811
    agent = AgentRuntime(registry=site.registry_url, router=site.router_url)

    @agent.skill(where)
    def support(hop: Hop):
        hop.reach("tickets", "create", {"title": f"<b>wording {hop.attempt}</b>"})
        assert hop.attempt > 1

    with agent:
        held = site.client.submit_task(Task(skill_id=where))
        page = "inbox" if where == "inbox" else f"tasks/{held.task_id}"
        tab.goto(f"{site.registry_url}/{page}")
        expect(tab.locator(".earlier")).to_contain_text("<b>wording 1</b>")
        tab.get_by_role("button", name="Same as this one").click()

        assert site.client.wait(held.task_id, 30).state == "succeeded"
    assert site.server.seen == ["POST /tickets"]
