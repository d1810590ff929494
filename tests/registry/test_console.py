from playwright.sync_api import expect, sync_playwright

from tests.hosting.wire import beat, manifest, offer, register, send, skill

HOSTILE = "\"'><img src=x onerror=alert(1)>{{7*7}}"


def register_hostile(cluster):
    body = manifest(
        HOSTILE, skill(HOSTILE, description=HOSTILE), tags=[HOSTILE, "a&b #1", "w" * 128]
    )
    assert offer(cluster, body | {"display_name": HOSTILE}).status == 201


def test_hostile_text_stays_text(cluster):
    register_hostile(cluster)
    for path in ("/", "/?tag=%3Cimg%20src=x%3E"):
        reply = send(cluster.registry_url, "GET", path)
        assert b"&lt;img" in reply.body
        assert b"<img" not in reply.body
        assert "default-src 'none'" in reply.headers["Content-Security-Policy"]


def test_an_operator_browses_the_fleet(cluster, program):
    complaints = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.goto(cluster.registry_url)
        expect(page.locator("main")).to_contain_text("No agent has registered yet")

        register_hostile(cluster)
        register(cluster, "writer", skill("summarise"), instance_id="w", max_concurrency=8)
        beat(cluster, "w", "writer", load_level=0.5)
        rows = page.locator("tbody tr")
        page.goto(f"{cluster.registry_url}/?limit=1")
        expect(page.locator("header")).to_contain_text("2 agents · 2 instances")
        page.get_by_text("Next page").click()
        for shown in ("writer", "summarise", "50% of 8", "s ago"):
            expect(rows).to_contain_text(shown)

        page.get_by_role("link", name="Agent-Reach").click()
        expect(page.get_by_text("Last heartbeat")).to_be_in_viewport(ratio=1)
        page.get_by_role("link", name="a&b #1").click()
        expect(rows).to_have_count(1)
        expect(rows.locator("strong")).to_have_text(HOSTILE)
    assert complaints == []
