"""The pages' routes, and the access check that every request for one goes through."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import aiohttp_jinja2
from aiohttp import web

from agent_reach.net.jobs import Jobs
from agent_reach.net.remote import Remote
from agent_reach.protocol.errors import AccessDenied, AgentReachError
from agent_reach_hosting import log
from agent_reach_hosting.access import (
    APPROVER,
    admit,
    bearer_token,
    check_role,
    grant_for,
    identify,
)
from agent_reach_hosting.config import Config
from agent_reach_hosting.exchange import Exchange
from agent_reach_hosting.grants import Grant
from agent_reach_hosting.http_server import NO_ROUTE_PAGE
from agent_reach_hosting.routes import Route
from agent_reach_registry.console import (
    assets,
    bulk,
    calls,
    conversation,
    erasure,
    files,
    inbox,
    schedules,
    tasks,
    traffic_map,
    usage,
)
from agent_reach_registry.console.filters import CallsQuery, TasksQuery
from agent_reach_registry.console.fleet import FleetPages
from agent_reach_registry.console.page_request import PageRequest, address
from agent_reach_registry.console.sessions import Sessions
from agent_reach_registry.console.status import StatusApi
from agent_reach_registry.console.try_it import TryPage
from agent_reach_registry.registry import Registry

View = Callable[[PageRequest], Awaitable[web.StreamResponse]]
AccessCheck = Callable[[PageRequest], Awaitable[None]]


class Console:
    def __init__(
        self, registry: Registry, app: web.Application, config: Config, router_urls: Sequence[str]
    ) -> None:
        self._config = config
        trust = config.current.tls.trust_for(config.current.registry.router_urls)
        self._router = Remote("router", router_urls, "", trust)  # each visitor brings a token
        self._sessions = Sessions(config.current, registry)
        self._fleet = FleetPages(registry, config.current.registry.ttl_sec)
        self._status = StatusApi(registry, self._router)
        self._try = TryPage(registry)
        self._jobs = Jobs()
        app[aiohttp_jinja2.APP_KEY] = assets.TEMPLATES
        app[NO_ROUTE_PAGE] = self._no_route

    def start(self) -> None:
        self._jobs.supervise(self._fleet.keep_trends)

    async def close(self) -> None:
        await self._jobs.stop()
        await self._router.close()

    def routes(self) -> list[Route]:
        page, one = self._page, "{id:[^/]+}"
        return [
            *self._status.routes(),
            page("GET", "/", self._fleet.list_agents),
            page("GET", f"/agents/{one}", self._fleet.show_agent),
            page("POST", f"/agents/{one}/{{action:drain|undrain}}", self._fleet.drain),
            page("POST", f"/agents/{one}/traffic", self._fleet.share),
            page("GET", "/tasks", tasks.list_tasks),
            page("GET", f"/tasks/{one}", tasks.show_task),
            page("GET", f"/tasks/{one}/record", tasks.show_record),
            page("GET", f"/tasks/{one}/timeline", tasks.show_timeline),
            page("GET", f"/tasks/{one}/events/{{seq:[1-9][0-9]{{0,11}}}}", tasks.show_event),
            page("GET", f"/tasks/{one}/session", conversation.show_session),
            page("POST", f"/tasks/{one}/answer", inbox.answer),
            page("POST", f"/tasks/{one}/retry", tasks.retry),
            page("POST", f"/tasks/{one}/{{action:cancel|pause|resume}}", tasks.steer),
            page("POST", f"/tasks/{one}/{{action:approve|deny|resolve}}", inbox.decide_task),
            page("GET", "/inbox", inbox.show_inbox, access=self._require_approver),
            page("GET", "/calls", calls.list_calls),
            page("GET", "/calls.jsonl", calls.export),
            page("GET", f"/calls/{one}", calls.show_call),
            page("POST", f"/calls/{one}/{{action:resolve|retry|discard}}", inbox.decide_call),
            page(
                "POST",
                f"/calls/{one}/{{action:approve|deny}}",
                inbox.decide_call,
                access=self._require_approver,
            ),
            page("GET", "/confirm/tasks", partial(bulk.count, TasksQuery)),
            page("POST", "/confirm/tasks", partial(bulk.start, "tasks")),
            page("GET", "/confirm/calls", partial(bulk.count, CallsQuery)),
            page("POST", "/confirm/calls", partial(bulk.start, "calls")),
            page("GET", "/bulk", bulk.list_jobs),
            page("GET", f"/bulk/{one}", bulk.show_job),
            page("POST", f"/bulk/{one}/stop", bulk.stop),
            page("GET", "/confirm/erasure", erasure.confirm),
            page("POST", "/confirm/erasure", erasure.erase),
            page("GET", f"/erasures/{one}", erasure.show_erasure),
            page("GET", f"/files/{one}", files.download, access=self._require_approver),
            page("GET", "/usage", usage.show_usage),
            page("GET", "/schedules", schedules.list_schedules),
            page("POST", f"/schedules/{one}/run", schedules.run_now),
            page("GET", "/map", traffic_map.show_map),
            page("GET", "/try", self._try.show_form),
            page("POST", "/try", self._try.submit),
            page("GET", "/login", self._show_sign_in, access=_allow_anyone),
            page("POST", "/login", self._sign_in, access=_allow_anyone),
            page("POST", "/logout", self._sign_out, access=self._require_session),
            Route("GET", "/static/{name}", "public", assets.static_file),
        ]

    def _page(self, method: str, path: str, view: View, access: AccessCheck | None = None) -> Route:
        check = access or self._require_operator

        async def handle(exchange: Exchange) -> web.StreamResponse:
            page_request = PageRequest(exchange, self._router)
            try:
                if page_request.settings.agents:
                    await check(page_request)
                else:
                    page_request.identity = await identify(page_request.request, self._config)
                    page_request.actor = page_request.identity.id
                if method == "POST":
                    await page_request.read_form()
                response = await view(page_request)
            except AgentReachError as error:
                response = await _refusal(page_request, error)
            if not response.prepared:
                response.headers.update(assets.HEADERS)
            return response

        return Route(method, path, "public", handle)

    async def _no_route(self, request: web.Request, error: AgentReachError) -> web.StreamResponse:
        async def refuse(page_request: PageRequest) -> web.Response:
            raise AgentReachError(
                error.code, "there is no page at this address", status=error.status
            )

        exchange = Exchange(
            request, await admit(request, "public", self._config), self._config.current
        )
        route = self._page("GET", request.path, refuse, self._require_approver)
        response: web.StreamResponse = await route.handler(exchange)
        return response

    async def _require_operator(self, page_request: PageRequest) -> None:
        await self._require_approver(page_request)
        if page_request.is_approver:
            raise AccessDenied("role_required", "an approver has only the Inbox")

    async def _require_approver(self, page_request: PageRequest) -> None:
        bearer = bearer_token(page_request.request)
        token = bearer or self._sessions.token_of(page_request.request)
        grant = await self._grant(token)
        page_request.identity, page_request.actor = grant.identity, grant.actor
        page_request.token, page_request.has_session = token, not bearer

    async def _require_session(self, page_request: PageRequest) -> None:
        """To sign out. A token that is refused today may be taken again tomorrow."""
        page_request.token = self._sessions.token_of(page_request.request)

    async def _grant(self, token: str) -> Grant:
        grant = await grant_for(token, self._config)
        check_role(grant.identity, APPROVER)
        return grant

    async def _show_sign_in(self, page_request: PageRequest) -> web.Response:
        return (
            page_request.go_back()
            if page_request.identity
            else page_request.render("login.html", error=None)
        )

    async def _sign_in(self, page_request: PageRequest) -> web.Response:
        token = page_request.form.get("token", "").strip()
        try:
            grant = await self._grant(token)
            is_operator = "operator" in grant.identity.roles
            response = page_request.go_back() if is_operator else page_request.redirect("inbox")
            await self._sessions.begin(token, page_request.request, response)
        except AgentReachError as error:
            log.warning("sign_in_refused", code=error.code)
            detail = "this token is unknown, or has expired" if error.status == 401 else str(error)
            return page_request.render("login.html", 403, error=detail)
        log.info("signed_in", identity_id=grant.identity.id, by=grant.actor)
        return response

    async def _sign_out(self, page_request: PageRequest) -> web.Response:
        response = page_request.redirect("login")
        await self._sessions.end(page_request.request, response)
        return response


async def _allow_anyone(page_request: PageRequest) -> None:
    pass


async def _refusal(page_request: PageRequest, error: AgentReachError) -> web.Response:
    is_stranger = isinstance(error, AccessDenied) and page_request.identity is None
    is_browser = "text/html" in page_request.request.headers.get("Accept", "")
    could_sign_in = (
        is_browser and page_request.settings.agents and not bearer_token(page_request.request)
    )
    if page_request.is_approver and is_browser and not page_request.here:
        return page_request.redirect("inbox")
    if is_stranger and could_sign_in and page_request.request.method == "GET":
        return page_request.redirect(address("login", back=page_request.here or None))
    if is_stranger and could_sign_in and error.code != "stale_form":
        detail = "your sign-in has ended, so nothing was done"
        typed = await page_request.what_was_typed()
        return page_request.render("login.html", 403, error=detail, typed=typed)
    response = page_request.render("error.html", error.status, error=error)
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
