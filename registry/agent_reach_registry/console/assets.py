"""The templates and the static files, and the headers that every page is sent with."""

import hashlib
from importlib.resources import files

import jinja2
from aiohttp import web

from agent_reach.protocol.errors import NotFound
from agent_reach.protocol.names import new_id
from agent_reach_hosting.exchange import Exchange
from agent_reach_hosting.protocol.spending import DIVERGED
from agent_reach_hosting.protocol.waiting import RETURNED
from agent_reach_registry.console.answer_form import controls
from agent_reach_registry.console.bulk_actions import ACTIONS, why_skipped
from agent_reach_registry.console.edit_form import edit_controls, edit_layout
from agent_reach_registry.console.filters import LABELS, PERIODS
from agent_reach_registry.console.formats import FILTERS
from agent_reach_registry.console.gist import gist

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

_TYPES = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}
_FILES = {name: (files(__package__) / "static" / name).read_bytes() for name in _TYPES}
_FILES["console.css"] += (files(__package__) / "static" / "lists.css").read_bytes()
_VERSION = hashlib.sha256(b"".join(_FILES.values())).hexdigest()[:12]

# One for the process: compiling the templates costs more than starting a registry.
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.filters |= FILTERS | {"controls": controls, "gist": gist, "why_skipped": why_skipped}
TEMPLATES.filters |= {"edit_controls": edit_controls, "edit_layout": edit_layout}
TEMPLATES.globals.update(version=_VERSION, new_id=new_id, DIVERGED=DIVERGED, RETURNED=RETURNED)
TEMPLATES.globals.update(BULK_ACTIONS=ACTIONS, LABELS=LABELS, PERIODS=PERIODS)


async def static_file(exchange: Exchange) -> web.Response:
    if (name := exchange.path("name")) not in _FILES:
        raise NotFound("not_found", f"there is no file {name!r}")
    is_current = exchange.request.query.get("v") == _VERSION
    headers = HEADERS | ({"Cache-Control": "max-age=31536000"} if is_current else {})
    return web.Response(
        body=_FILES[name], content_type=_TYPES[name], charset="utf-8", headers=headers
    )
