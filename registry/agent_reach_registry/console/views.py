"""The pages' routes, and the door that every request for one goes through."""

from collections.abc import Awaitable, Callable, Sequence

import aiohttp_jinja2
from aiohttp import web

from agent_reach.net.jobs import Jobs
from agent_reach.net.remote import Remote
from agent_reach.protocol.errors import AccessDenied, AgentReachError
from agent_reach_hosting import log
from agent_reach_hosting.access import bearer_token, check_role, grant_for, identify
from agent_reach_hosting.config import Config
from agent_reach_hosting.exchange import Exchange
from agent_reach_hosting.routes import Route
from agent_reach_hosting.settings import Identity
from agent_reach_registry.console import assets, calls, inbox, schedules, tasks, traffic_map
from agent_reach_registry.console.fleet import FleetPages
from agent_reach_registry.console.sessions import Sessions
from agent_reach_registry.console.try_it import TryPage
from agent_reach_registry.console.visit import Visit, address
from agent_reach_registry.registry import Registry

View = Callable[[Visit], Awaitable[web.StreamResponse]]
Door = Callable[[Visit], Awaitable[None]]


class Console:
    def __init__(
        self, registry: Registry, app: web.Application, config: Config, router_urls: Sequence[str]
    ) -> None:
        self._config = config
        trust = config.current.tls.trust_for(config.current.registry.router_urls)
        self._router = Remote("router", router_urls, "", trust)  # each visitor brings a token
        self._sessions = Sessions(config.current, registry)
        self._fleet = FleetPages(registry, config.current.registry.ttl_sec)
        self._try = TryPage(registry)
        self._jobs = Jobs()
        app[aiohttp_jinja2.APP_KEY] = assets.TEMPLATES

    def start(self) -> None:
        self._jobs.supervise(self._fleet.keep_trends)

    async def close(self) -> None:
        await self._jobs.stop()
        await self._router.close()

    def routes(self) -> list[Route]:
        page, one = self._page, "{id:[^/]+}"
        return [
            page("GET", "/", self._fleet.list_agents),
            page("GET", f"/agents/{one}", self._fleet.show_agent),
            page("POST", f"/agents/{one}/{{action:drain|undrain}}", self._fleet.drain),
            page("GET", "/tasks", tasks.list_tasks),
            page("GET", f"/tasks/{one}", tasks.show_task),
            page("GET", f"/tasks/{one}/record", tasks.show_record),
            page("POST", f"/tasks/{one}/retry", tasks.retry),
            page("POST", f"/tasks/{one}/{{action:cancel|pause|resume}}", tasks.steer),
            page("POST", f"/tasks/{one}/{{action:approve|deny|resolve}}", inbox.decide_task),
            page("GET", "/inbox", inbox.show_inbox),
            page("GET", "/calls", calls.list_calls),
            page("GET", "/calls.jsonl", calls.export),
            page("GET", f"/calls/{one}", calls.show_call),
            page(
                "POST",
                f"/calls/{one}/{{action:approve|deny|resolve|retry|discard}}",
                inbox.decide_call,
            ),
            page("GET", "/schedules", schedules.list_schedules),
            page("POST", f"/schedules/{one}/run", schedules.run_now),
            page("GET", "/map", traffic_map.show_map),
            page("GET", "/try", self._try.show_form),
            page("POST", "/try", self._try.submit),
            page("GET", "/login", self._show_sign_in, door=_let_anyone_in),
            page("POST", "/login", self._sign_in, door=_let_anyone_in),
            page("POST", "/logout", self._sign_out, door=self._let_any_session_in),
            Route("GET", "/static/{name}", "public", assets.static_file),
        ]

    def _page(self, method: str, path: str, view: View, door: Door | None = None) -> Route:
        admit = door or self._let_operators_in

        async def handle(exchange: Exchange) -> web.StreamResponse:
            visit = Visit(exchange, self._router)
            try:
                if visit.settings.agents:
                    await admit(visit)
                else:
                    visit.identity = await identify(visit.request, self._config)
                if method == "POST":
                    await visit.read_form()
                response = await view(visit)
            except AgentReachError as error:
                response = _refusal(visit, error)
            if not response.prepared:
                response.headers.update(assets.HEADERS)
            return response

        return Route(method, path, "public", handle)

    async def _let_operators_in(self, visit: Visit) -> None:
        bearer = bearer_token(visit.request)
        token = bearer or self._sessions.token_of(visit.request)
        visit.identity = await self._operator(token)
        visit.token, visit.has_session = token, not bearer

    async def _let_any_session_in(self, visit: Visit) -> None:
        """To sign out. A token that is refused today may be taken again tomorrow."""
        visit.token = self._sessions.token_of(visit.request)

    async def _operator(self, token: str) -> Identity:
        return check_role((await grant_for(token, self._config)).identity, ("operator",))

    async def _show_sign_in(self, visit: Visit) -> web.Response:
        return visit.go_back() if visit.identity else visit.render("login.html", error=None)

    async def _sign_in(self, visit: Visit) -> web.Response:
        token, response = visit.form.get("token", "").strip(), visit.go_back()
        try:
            identity = await self._operator(token)
            await self._sessions.begin(token, visit.request, response)
        except AgentReachError as error:
            log.warning("sign_in_refused", code=error.code)
            detail = "this token is unknown, or has expired" if error.status == 401 else str(error)
            return visit.render("login.html", 403, error=detail)
        log.info("signed_in", identity_id=identity.id)
        return response

    async def _sign_out(self, visit: Visit) -> web.Response:
        response = visit.redirect("login")
        await self._sessions.end(visit.request, response)
        return response


async def _let_anyone_in(visit: Visit) -> None:
    pass


def _refusal(visit: Visit, error: AgentReachError) -> web.Response:
    is_stranger = isinstance(error, AccessDenied) and visit.identity is None
    is_browser = "text/html" in visit.request.headers.get("Accept", "")
    could_sign_in = is_browser and visit.settings.agents and not bearer_token(visit.request)
    if is_stranger and could_sign_in and visit.request.method == "GET":
        return visit.redirect(address("login", back=visit.here or None))
    if is_stranger and could_sign_in and error.code != "stale_form":
        return visit.render("login.html", 403, error="your sign-in has ended, so nothing was done")
    response = visit.render("error.html", error.status, error=error)
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
