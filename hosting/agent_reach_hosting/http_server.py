"""What makes a list of routes a service: access, problem replies, probes and a socket."""

import contextlib
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, Protocol

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Struct

from agent_reach.net.jobs import check_loops
from agent_reach.protocol.errors import AgentReachError, NotFound
from agent_reach_hosting import grants, log, openapi, problems
from agent_reach_hosting.access import ANY_IDENTITY, OPERATOR, admit
from agent_reach_hosting.config import Config
from agent_reach_hosting.connections import BACKLOG, BodyStalled, Connections
from agent_reach_hosting.exchange import Exchange
from agent_reach_hosting.metrics import CONTENT_TYPE, Metrics
from agent_reach_hosting.routes import Reply, Route, Signature
from agent_reach_hosting.settings import Address

# For a service that has pages: what a browser gets at a mistyped address.
NO_ROUTE_PAGE = web.AppKey[Callable[[web.Request, AgentReachError], Awaitable[web.StreamResponse]]](
    "no_route_page"
)


class Service(Protocol):
    app: web.Application
    metrics: Metrics

    def routes(self) -> Iterable[Route]: ...

    def check_ready(self) -> None:
        """Raise Unavailable, with the reason, unless new work is welcome."""

    async def measure(self) -> None:
        """Bring the gauges up to date."""

    async def start(self) -> None: ...

    async def drain(self) -> None:
        """Finish or let go of running work, and end long polls and streams."""

    async def close(self) -> None: ...


def bind(name: str, address: Address) -> socket.socket:
    try:
        family, *_, where = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        return socket.create_server(where, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "no such host"
        detail = f"the {name} cannot listen on {address.host}:{address.port}: {cause}"
        raise AgentReachError("cannot_listen", f"{detail} (see {name}.listen)") from None


class Status(Struct):
    status: str


@contextlib.asynccontextmanager
async def serving(
    name: str, service: Service, config: Config, listener: socket.socket
) -> AsyncIterator[None]:
    async def healthz(exchange: Exchange) -> Status:
        return Status("ok")

    async def readyz(exchange: Exchange) -> Status:
        service.check_ready()
        check_loops()
        return Status("ready")

    async def reload(exchange: Exchange) -> Status:
        del exchange.request[grants.GRANT]  # so that one who replaces their own token is answered
        await config.reload(by=exchange.identity.id)
        return Status("reloaded")

    async def description(exchange: Exchange) -> dict[str, Any]:
        return openapi.describe(name, routes)

    async def metrics(exchange: Exchange) -> web.Response:
        await service.measure()
        return web.Response(
            body=service.metrics.exposition(), headers={"Content-Type": CONTENT_TYPE}
        )

    routes = [
        *service.routes(),
        Route("GET", "/healthz", "public", healthz, "Whether the process is up"),
        Route("GET", "/readyz", "public", readyz, "Whether new work is welcome"),
        Route(
            "GET", "/metrics", ANY_IDENTITY, metrics, "For Prometheus", other_media=("text/plain",)
        ),
        Route("GET", "/openapi.json", ANY_IDENTITY, description, "This description"),
        Route("POST", "/v1/admin/reload", OPERATOR, reload, "Read server.yaml again"),
    ]
    connections = Connections(config)
    config.on_change.append(lambda: grants.end_revoked(connections.requests.values(), config))
    service.app.add_routes(
        web.route(route.method, route.path, _guarded(route, config, service.metrics, connections))
        for route in routes
    )
    service.app.router.add_route("*", "/{anything:(?s:.*)}", _no_route)
    async with connections.serving(service.app, listener):
        yield


def _guarded(route: Route, config: Config, metrics: Metrics, connections: Connections) -> Handler:
    query, body, _ = Signature.of(route.handler)

    async def handle(request: web.Request) -> web.StreamResponse:
        settings = config.current
        connections.requests[id(request)] = request
        try:
            asking = route.admit(request) if route.admit else admit(request, route.audience, config)
            exchange = Exchange(request, await asking, settings)
            arguments = {}
            if query:
                arguments["query"] = exchange.query(query)
            if body:
                arguments["body"] = await exchange.body(body)
            answer = await route.handler(exchange, **arguments)
            if type(answer) is Reply:
                return exchange.reply(*answer)
            if isinstance(answer, web.StreamResponse):
                return answer
            return (
                web.Response(status=204)
                if answer is None
                else exchange.reply(answer, route.statuses[0])
            )
        except AgentReachError as error:
            refusal = error
        except BodyStalled:
            detail = "the body did not arrive within limits.client_timeout_sec"
            refusal = AgentReachError("body_stalled", detail, status=408)
        except Exception as error:
            log.error("request_failed", error, method=request.method, path=request.rel_url.raw_path)
            refusal = AgentReachError("internal_error", "something broke; see the log")
        finally:
            del connections.requests[id(request)]
        metrics.problems[refusal.code, str(refusal.status)].inc()
        return problems.response(refusal)

    return handle


def _is_browsing(request: web.Request) -> bool:
    wants_page = request.method == "GET" and "text/html" in request.headers.get("Accept", "")
    return wants_page and not request.path.startswith("/v1/")


async def _no_route(request: web.Request) -> web.StreamResponse:
    allowed: set[str] = set()
    for resource in request.app.router.resources():
        if resource is not request.match_info.route.resource:
            allowed |= (await resource.resolve(request))[1]
    detail = f"there is no route {request.method} {request.rel_url.raw_path}"
    error: AgentReachError = NotFound("not_found", detail)
    if allowed:
        error = AgentReachError("method_not_allowed", detail, status=405)
    page = request.app.get(NO_ROUTE_PAGE) if _is_browsing(request) else None
    response = await page(request, error) if page else problems.response(error)
    if allowed:
        response.headers["Allow"] = ", ".join(sorted(allowed))
    return response
