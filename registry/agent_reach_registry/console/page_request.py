"""One request for a page: what it asks, the router in its visitor's name, and the answer.

Every address that leaves here is relative, so the pages work under any prefix of a proxy.
"""

import re
from collections.abc import Collection
from contextlib import AbstractAsyncContextManager, suppress
from datetime import UTC, datetime
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, urlencode

import aiohttp
import aiohttp_jinja2
import msgspec
from aiohttp import web
from msgspec.structs import fields
from yarl import URL

from agent_reach.net.http import TooLarge, read_bounded
from agent_reach.net.remote import Remote, path
from agent_reach.protocol import codec
from agent_reach.protocol.errors import InvalidRequest, Unavailable, invalid_field
from agent_reach_hosting.exchange import Exchange
from agent_reach_hosting.origins import is_https
from agent_reach_hosting.settings import Identity
from agent_reach_registry.console.sessions import CsrfGuard

T = TypeVar("T")

_ROUTER_TIMEOUT_SEC = 10
_STREAM_SILENCE_SEC = 120
_MAX_FORM_FIELDS = 32
_MAX_TRAIL = 20  # earlier pages that an address remembers
_FIRST_PAGE = "-"  # in a trail
_HIDDEN_FIELDS = {
    *("csrf", "back", "hold_id", "task_id", "attempt_count", "edit_layout", "like"),
    *("do", "job_id", "at_most", "filter"),
}
_NEVER_SENT = aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError
# A relative address that cannot climb: it starts with a letter, and no segment is `.` or `..`.
_OWN_PAGE = re.compile(r"([a-z][a-z.]*(/(?!(\.|%2[eE]){1,2}([/?]|$))[^/\\?# ]+)*)?(\?[^#]*)?")

# An address can only pick one of these, so a link cannot put words on a page.
_NOTICES = {
    "answer": "Answered.",
    "approve": "Approved.",
    "deny": "Denied.",
    "resolve": "Resolved.",
    "route_again": "Routed again. If no agent takes it, it comes back here.",
    "fail": "Failed, with your words as its error.",
    "cancel": "Cancelled.",
    "pause": "The task pauses before its next hop.",
    "resume": "Resumed.",
    "retry": "This new task goes on from the hop that failed.",
    "discard": "Discarded.",
    "submit": "Submitted.",
    "fire": "Started, outside its schedule.",
    "start": "Started.",
    "started_before": "This had been started already, so nothing more was.",
    "stop": "Stopping. What has been done stays done.",
    "stop_too_late": "It had finished already.",
    "drain": "Drained. Running hops finish, and no new ones are sent.",
    "undrain": "Taking hops again.",
    "share": "New work follows these shares. Open work keeps its version.",
    "unshare": "Shares cleared. New work goes to any version.",
    "applied": "Sent, and the target took it.",
    "applied_as_edited": "Sent with your changes, and the target took it.",
    "applied_by_fallback": "The target did not take it, but its fallback did.",
    "refused": "The target refused it, so nothing was done.",
    "perhaps_applied": "It is not known whether the target has acted.",
    "held": "Nothing was sent: the call is held again, and its card says why.",
    "referred": "Nothing was sent yet: an operator must check that it is no repeat.",
    "running": "The call is under way. The target has not taken it yet.",
    "not_applied": "The call did not get through.",
    "only_approved": "Approved, and the approval stands, but the call did not get through.",
}
_BAD_NEWS = {"refused", "perhaps_applied", "not_applied", "only_approved", "held", "stop_too_late"}


class PageRequest:
    def __init__(self, exchange: Exchange, router: Remote) -> None:
        self.request = exchange.request
        self.settings = exchange.settings
        self.guard = CsrfGuard(self.request)
        self.identity: Identity | None = None
        self.actor = ""  # who is signed in, as their decisions are recorded
        self.token = ""
        self.has_session = False
        self.form: dict[str, str] = {}
        self._router = router
        self._page = self.request.rel_url.raw_path[1:]
        self._given = [
            (key, value.strip())
            for key, value in self.request.query.items()
            if value.strip() and key != "done"  # a filter that is left blank is no filter
        ]
        self.root = "../" * self._page.count("/") or "./"

    @property
    def subject(self) -> str:
        """The id in the path."""
        return re.sub(r"^~(\.\.?)$", r"\1", self.request.match_info["id"])

    @property
    def is_approver(self) -> bool:
        """And no operator, so that their Inbox is all they have."""
        return self.identity is not None and "operator" not in self.identity.roles

    @property
    def here(self) -> str:
        """This page, seen from the root."""
        return _with_query(self._page, self._given)

    @property
    def service_urls(self) -> dict[str, str]:
        """As an agent at the visitor's side would name them."""
        host = self.request.headers.get("Host", "127.0.0.1")
        registry = f"{'https' if is_https(self.request) else 'http'}://{host}"
        router = URL(self._router.url).with_user(None)
        if router.host in ("127.0.0.1", "::1", "localhost"):
            with suppress(ValueError):
                router = router.with_host(URL(registry).host or router.host)
        return {"registry": registry, "router": str(router)}

    def url(self, *segments: str, **query: Any) -> str:
        return self.root + address(*segments, **query)

    def with_query(self, page: str | None = None, **changes: Any) -> str:
        """This address with some parameters changed, from the start of its list."""
        kept = [pair for pair in self._given if pair[0] not in ("cursor", "trail", *changes)]
        return self.root + _with_query(page or self._page, [*kept, *changes.items()])

    def next_page(self, cursor: str, **changes: Any) -> str:
        """Of a list whose cursors lead only forwards. Its `trail` is the way back."""
        trail = [*self._all("trail"), *(self._all("cursor") or [_FIRST_PAGE])]
        return self.with_query(**changes, cursor=cursor, trail=trail[-_MAX_TRAIL:])

    def previous_page(self) -> str | None:
        if not (trail := self._all("trail")):
            return None
        cursor = trail.pop()
        return self.with_query(cursor=None if cursor == _FIRST_PAGE else cursor, trail=trail)

    def query(self, kind: type[T], only: Collection[str] = (), but: Collection[str] = ()) -> T:
        lists = {each.name for each in fields(kind) if each.default_factory is list}  # type: ignore[arg-type]
        values = {
            name: self._all(name) if name in lists else value
            for name, value in self._given
            if name not in ("trail", *but) and (name in only or not only)
        }
        return convert(values, kind)

    async def read_form(self) -> None:
        await self._read_fields()
        self.guard.check(self.form.pop("csrf", ""), self.token)

    async def what_was_typed(self) -> dict[str, str]:
        """In a form that is refused unread. Another site's form may not put words on a page."""
        if self.request.headers.get("Sec-Fetch-Site") != "same-origin":
            return {}
        with suppress(InvalidRequest):
            await self._read_fields()
        return {name: text for name, text in self.form.items() if name not in _HIDDEN_FIELDS}

    async def _read_fields(self) -> None:
        limit = self.settings.limits.max_body_bytes
        try:
            body = await read_bounded(self.request.content, limit)
            self.form = dict(parse_qsl(body.decode(), max_num_fields=_MAX_FORM_FIELDS))
        except TooLarge:
            detail = f"the form is larger than limits.max_body_bytes ({limit})"
            raise InvalidRequest("body_too_large", detail, status=413) from None
        except (ValueError, web.RequestPayloadError, ConnectionError):
            raise InvalidRequest("malformed_body", "the form cannot be read", status=400) from None

    def json_field(self, name: str) -> Any:
        try:
            text = self.form.get(name, "").encode()
            return codec.parse(text, object, self.settings.limits.max_nesting)
        except InvalidRequest as error:
            raise invalid_field(f"/{name}", error.detail.removeprefix("the body ")) from None

    def json_or_text(self, name: str) -> Any:
        """A plain sentence is a text. What opens like JSON is held to it, or a slip would pass."""
        text = self.form.get(name, "").strip()
        try:
            return self.json_field(name)
        except InvalidRequest as error:
            if not text.startswith(("{", "[", '"')):
                return text.replace("\r\n", "\n")
            detail = f"{error.errors[0].detail}; a text that opens so must be a JSON string"
            raise invalid_field(f"/{name}", detail) from None

    def list_field(self, name: str) -> list[str]:
        return [each.strip() for each in self.form.get(name, "").split(",") if each.strip()]

    async def fetch(self, *segments: str, **query: Any) -> bytes:
        target, headers = path(*segments, **query), self._credentials()
        return await self._router.call(
            "GET", target, timeout_sec=_ROUTER_TIMEOUT_SEC, headers=headers
        )

    def stream(
        self, *segments: str, **query: Any
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        target, headers = path(*segments, **query), self._credentials()
        return self._router.open("GET", target, None, _STREAM_SILENCE_SEC, "*/*", headers)

    async def get(self, kind: type[T], *segments: str, **query: Any) -> T:
        return codec.from_json(await self.fetch(*segments, **query), kind)

    async def post(
        self, kind: type[T], *segments: str, body: Any, method: str = "POST", **query: Any
    ) -> T:
        """Sent once, to the first router that is there: only the operator may repeat an action."""
        target, headers = path(*segments, **query), self._credentials()
        others = self._router.url_count - 1
        while True:
            try:
                async with self._router.open(
                    method, target, body, _ROUTER_TIMEOUT_SEC, codec.JSON, headers
                ) as response:
                    return codec.from_json(await response.read(), kind)
            except Unavailable as error:
                if error.code != "unreachable":
                    raise
                if not isinstance(error.__context__, _NEVER_SENT):
                    detail = "the router was asked and has not answered, so this may have been done"
                    raise Unavailable("no_answer", detail) from None
                if (others := others - 1) < 0:
                    raise

    def render(self, template: str, status: int = 200, **context: Any) -> web.Response:
        context.setdefault("section", self._page.partition("/")[0])
        context |= {
            "page_request": self,
            "now": datetime.now(UTC),
            "notice": _NOTICES.get(self.request.query.get("done", "")),
            "is_bad_news": self.request.query.get("done") in _BAD_NEWS,
            "csrf": self.guard.proof(self.token),
        }
        response = aiohttp_jinja2.render_template(template, self.request, context, status=status)
        self.guard.remember(response)
        return response

    def redirect(self, page: str) -> web.Response:
        return web.Response(status=303, headers={"Location": self.root + page})

    def go_back(self, done: str | None = None) -> web.Response:
        """To the page that the form was on."""
        page = self.came_from
        return self.redirect(f"{page}{'&' if '?' in page else '?'}done={done}" if done else page)

    @property
    def came_from(self) -> str:
        page = self.form.get("back") or self.request.query.get("back", "")
        return page if page.isascii() and page.isprintable() and _OWN_PAGE.fullmatch(page) else ""

    def _all(self, name: str) -> list[str]:
        return [value for key, value in self._given if key == name]

    def _credentials(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}


def address(*segments: str, **query: Any) -> str:
    """A page, seen from the root. The task ids `.` and `..` get a `~`, or they would be folders."""
    steps = ("~" + each if each in (".", "..") else quote(each, safe="") for each in segments)
    return _with_query("/".join(steps), list(query.items()))


def convert(values: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise codec.refusal(error) from None


def _with_query(page: str, pairs: list[tuple[str, Any]]) -> str:
    query = urlencode([pair for pair in pairs if pair[1] is not None], doseq=True)
    return f"{page}?{query}" if query else page
