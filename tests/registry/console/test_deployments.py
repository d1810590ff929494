"""The pages in a browser, as they are deployed: with TLS, peers, PostgreSQL and an issuer."""

import contextlib
import re
from types import SimpleNamespace

import pytest
import trustme
from playwright.sync_api import expect
from starlette.responses import JSONResponse

from agent_reach import AgentRuntime, Client, Task
from agent_reach.net.threads import LoopThread
from agent_reach.testing import Cluster
from agent_reach_hosting import jwts
from benchmarks.office import AGENTS, Office, token_of
from benchmarks.processes import Deployment, wait_until
from tests.hosting.wire import send
from tests.registry.console.conftest import OPERATOR
from tests.registry.console.test_browser import tab, updates_to
from tests.registry.console.test_bulk import erase, finishes, plain_page, start
from tests.registry.console.test_clicks import button
from tests.registry.console.test_lists import link, lost, press_filter, rows
from tests.router.external.servers import Planner, Site, a2a_app, card_of
from tests.router.gateway.test_jwts import ISSUER, jwk, signed
from tests.system.cluster.test_nginx import Nginx

__all__ = ["plain_page", "tab"]

GUARDED = {
    "service_token": "between-the-services",
    "agents": [
        {"id": "on-call", "token": OPERATOR, "roles": ["operator"]},
        {"id": "shop", "token": "token-of-shop"},
    ],
}


@pytest.fixture
def page(tab):
    """With no cookies, and no check of certificates. An error in a script fails the test."""
    context, errors = tab.context.browser.new_context(ignore_https_errors=True), []
    context.clock.install()
    context.on("weberror", lambda failure: errors.append(failure.error))
    context.on("dialog", lambda dialog: dialog.accept())
    yield context.new_page()
    context.close()
    assert errors == []


@pytest.fixture
def serve():
    """Starts an ASGI app, which is made for the address that it gets."""
    with contextlib.ExitStack() as exits:
        thread = exits.enter_context(contextlib.closing(LoopThread("sites")))

        def start_site(app_for):
            site = Site()
            exits.callback(lambda: thread.call(site.stop()))
            return thread.call(site.start(app_for(site.url)))

        yield start_site


def sign_in(page, url, token=OPERATOR):
    page.goto(url)
    page.get_by_label("Token").fill(token)
    button(page, "Sign in").click()
    expect(button(page, "Sign out")).to_be_visible()


@contextlib.contextmanager
def shipping(deployment, registry_url):
    shipped = []
    runtime = AgentRuntime(
        "shop", token="token-of-shop", registry=registry_url, router=deployment.router_urls
    )

    @runtime.skill
    def ship(order: str) -> None:
        shipped.append(order)

    runtime.start()
    try:
        yield shipped
    finally:
        runtime.stop(0)


class TlsNginx(Nginx):
    def prepare(self):
        super().prepare()
        issued = trustme.CA().issue_cert("127.0.0.1")
        issued.private_key_and_cert_chain_pem.write_to_path(self.dir / "site.pem")
        tls = f":{self.port} ssl; ssl_certificate site.pem; ssl_certificate_key site.pem;"
        conf = self.dir / "nginx.conf"
        conf.write_text(conf.read_text().replace(f":{self.port};", tls))


def test_behind_tls_and_a_prefix_work_is_found_mended_exported_and_erased(page, office, program):
    program("nginx")
    office.dead_letter("For ACME")
    task = lost(office, "ACME-1")
    registry = SimpleNamespace(port=office.cluster.registry_url.rpartition(":")[2])
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with TlsNginx(pages=registry) as nginx:
        root = f"https://127.0.0.1:{nginx.port}/reach/pages/"
        sign_in(page, f"{root}calls?q=acme&state=failed&state=unknown")
        expect(page).to_have_url(f"{root}calls?q=acme&state=failed&state=unknown")
        with page.expect_download() as download:
            link(page, "Export JSON Lines").click()
        assert "For ACME" in download.value.path().read_text()
        button(page, "Retry…").click()
        start(page, "Retry 1 call")
        updates_to(page, page.locator("#items"), "delivered")

        link(page, "Tasks").click()
        link(page, "Failures by cause").click()
        link(page, "1 task").click()
        link(page, "ship").click()
        link(page, "Erase…").click()
        erase(page, "Erase the tree")

        cookies = {each["name"]: (each["path"], each["secure"]) for each in page.context.cookies()}
        assert cookies["agent_reach_session"] == ("/reach/pages", True)
        button(page, "Sign out").click()
        expect(page).to_have_url(f"{root}login")
    assert office.client.get_task(task.task_id).erased.by == "on-call"
    assert [each for each in asked if not each.startswith(root)] == []


@pytest.mark.long
def test_with_postgresql_the_pages_and_a_count_outlast_one_of_two_routers(page, postgres):
    settings = GUARDED | {"router": {"journal": postgres.new_journal()}}
    with Deployment(settings, routers=2) as deployment:
        for url, order in zip(
            deployment.router_urls * 2, ["Café-1", "Café-2", "B-3"], strict=False
        ):
            with Client(url, token="token-of-shop") as client:
                client.submit_task(Task(tags=["ship"], payload={"order": order}))
        sign_in(page, f"{deployment.registry_url}/tasks")
        page.get_by_label("Search").fill("cafe")
        press_filter(page)
        expect(rows(page)).to_contain_text(["Café-2", "Café-1"])

        with shipping(deployment, deployment.registry_url) as shipped:
            button(page, "Retry…").click()
            expect(page.locator("h1")).to_have_text("Retry 2 tasks?")
            deployment.routers[0].kill()
            start(page, "Retry 2 tasks")
            finishes(page)
            updates_to(page, page.locator("#items tbody tr").last, "succeeded")
            wait_until(lambda: len(shipped) == 2)
        assert sorted(shipped) == ["Café-1", "Café-2"]

        page.locator("#items .name").first.click()
        link(page, "Erase…").click()
        erase(page, "Erase the tree")
        expect(page.locator(".facts")).to_contain_text("2 tasks")


@pytest.mark.long
def test_peer_registries_share_agents_drains_sign_ins_and_sign_outs(page):
    with (
        Deployment(GUARDED, registries=2) as deployment,
        shipping(deployment, deployment.registry_urls[0]),
    ):
        first, second = deployment.registry_urls
        sign_in(page, first)
        page.goto(second)
        updates_to(page, page.locator("main"), "shop")
        page.goto(f"{second}/agents/shop")
        button(page, "Drain agent").click()
        expect(button(page, "Undrain agent")).to_be_visible()
        page.goto(f"{first}/agents/shop")
        updates_to(page, page.locator(".heading"), "drained")

        session = page.context.cookies()
        button(page, "Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        page.context.add_cookies(session)
        wait_until(lambda: "/login" in page.goto(f"{second}/tasks").url)


def test_an_external_agent_is_tried_and_one_that_is_down_says_why(page, serve):
    planner = serve(lambda url: a2a_app(Planner(), card_of(url)))
    agents = [{"agent_id": "planner", "a2a": planner.url}, {"agent_id": "off", "a2a": Site().url}]
    with Cluster({"external_agents": agents}) as cluster:
        page.goto(cluster.registry_url)
        updates_to(page, page.locator("main"), "trip")
        page.goto(f"{cluster.registry_url}/agents/off")
        updates_to(page, page.locator("main"), "connection refused")
        expect(page.locator("main .good")).to_have_count(0)

        page.goto(f"{cluster.registry_url}/try?skill_id=plan")
        page.get_by_label("Payload").fill('"to Oslo"')
        button(page, "Submit the task").click()
        page.wait_for_url(re.compile("/tasks/"))
        updates_to(page, page.locator("#output"), "heard to Oslo")
        page.goto(f"{cluster.registry_url}/tasks?q=oslo&agent_id=planner")
        expect(rows(page)).to_contain_text(["to Oslo"])


class SignOn:
    """An office whose operator `a` signs in with the tokens of an issuer that has one key."""

    def __init__(self):
        self._kid = 0

    async def publish(self, scope, receive, send):
        await JSONResponse({"keys": [jwk("ES256", str(self._kid))]})(scope, receive, send)

    @property
    def token(self):
        return signed("ES256", str(self._kid))

    def withdraw_the_key(self):
        """The registry learns of it when it first meets the next key."""
        self._kid += 1
        assert send(self.url, "GET", "/v1/agents", token=self.token).status == 200


@pytest.fixture
def sign_on(serve, monkeypatch):
    monkeypatch.setattr(jwts, "_FETCH_AT_MOST_EVERY_SEC", 0)
    sign_on = SignOn()
    issuer = ISSUER | {"jwks_url": serve(lambda url: sign_on.publish).url}
    identities = [
        {"id": each, "token": token_of(each), "allowed_targets": ["*"]}
        for each in (*AGENTS, "portal")
    ]
    identities += [GUARDED["agents"][0], {"id": "a", "roles": ["operator"]}]
    with Office({"jwt": issuer, "agents": identities}) as office:
        sign_on.office, sign_on.url = office, office.cluster.registry_url
        yield sign_on


@pytest.mark.parametrize("is_noticed_first", [True, False])
def test_a_note_outlasts_a_jwks_sign_in_that_lapses(page, sign_on, is_noticed_first):
    letter = sign_on.office.dead_letter()
    sign_in(page, f"{sign_on.url}/confirm/calls?do=discard", sign_on.token)
    page.get_by_label("Note").fill("sent by post")
    sign_on.withdraw_the_key()

    if is_noticed_first:
        button(page, "Discard 1 call").click()
        expect(link(page, "Sign in in a new tab")).to_be_visible()
    sign_in(other := page.context.new_page(), f"{sign_on.url}/login", sign_on.token)
    other.close()
    if not is_noticed_first:
        button(page, "Discard 1 call").click()
        expect(page.get_by_role("alert")).to_contain_text("Send it again")
    page.clock.run_for(2_000)
    start(page, "Discard 1 call")
    finishes(page)

    [discard] = sign_on.office.operator.get_call(letter.call_id).interventions
    assert re.fullmatch(r"a: sent by post .*", f"{discard.by}: {discard.note}")


def test_ticks_and_dates_outlast_a_lapse_that_a_live_update_meets(page, sign_on):
    sign_in(page, f"{sign_on.url}/tasks?label=a:b", sign_on.token)
    page.get_by_label("From (UTC)").fill("2026-03-01T12:00")
    page.get_by_label("Failed").check()
    page.locator("h1").click()
    sign_on.withdraw_the_key()

    updates_to(page, page.locator("#stale"), "Your sign-in has ended")
    expect(page.get_by_label("From (UTC)")).to_have_value("2026-03-01T12:00")
    expect(page.get_by_label("Failed")).to_be_checked()


def test_without_script_a_lapse_shows_what_was_typed(plain_page, sign_on):
    sign_in(plain_page, f"{sign_on.url}/try", sign_on.token)
    plain_page.get_by_label("Payload").fill('{"text": "<b>An hour of work</b>"}')
    sign_on.withdraw_the_key()
    button(plain_page, "Submit the task").click()

    expect(plain_page.get_by_role("alert")).to_contain_text("nothing was done")
    expect(plain_page.locator("#typed")).to_contain_text('{"text": "<b>An hour of work</b>"}')
    foreign = {"Accept": "text/html", "Sec-Fetch-Site": "cross-site"}
    reply = send(sign_on.url, "POST", "/try", b"payload=Call+this+number", headers=foreign)
    assert (reply.status, b"Call this number" in reply.body) == (403, False)
