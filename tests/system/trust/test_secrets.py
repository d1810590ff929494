"""A secret is planted wherever one fits, and then looked for in all that real processes say."""

import base64
import hashlib
import os
import re
import sys
import time
from types import SimpleNamespace

import jwt
import pytest
import yaml

from agent_reach_hosting import settings_file
from agent_reach_hosting.settings_file import SettingsError
from benchmarks.ports import free_port
from benchmarks.processes import Process, wait_until
from benchmarks.servers import Redis
from tests.hosting.wire import NOWHERE, manifest, send, send_raw, skill
from tests.registry.console.visitor import Visitor
from tests.system.trust.outside import MANNERS, quoting
from tests.system.trust.routes import cluster_with_routes, filled

PLACES = """
    operator old_token new_token hashed_token disabled_token unknown_token service_token jwt_key
    target_secret target_header target_query proxy redacted webhook_secret webhook_url auth_token
    external_secret external_header external_query external_env external_option llm journal redis
"""
# The mark comes first, so that a secret that is cut short is found too.
SECRETS = {place: f"hush-{place}-".ljust(40, "z") for place in PLACES.split()}
S = SimpleNamespace(**SECRETS)
PROXY_LOGIN = base64.b64encode(f"me:{S.proxy}".encode()).decode()
SENT_OUT = [
    *(each for place, each in SECRETS.items() if place.startswith("target")),
    *(S.redacted, S.webhook_url, S.auth_token, S.llm, PROXY_LOGIN),
    *(S.external_secret, S.external_header, S.external_query),
]
TELLTALE = "import os, sys; sys.exit(f'bad key: {sys.argv[2]} {os.environ[\"API_KEY\"]}')"


def settings_with_secrets(outside, redis_port):
    url = f"http://{outside}"
    places = {manner: f"{url}/{manner}" for manner in MANNERS} | {"absent": NOWHERE}
    target = {
        "secret": S.target_secret,
        "headers": {"X-Api-Key": S.target_header},
        "redact": ["password"],
        "retry": {"max_attempts": 1},
        "actions": {
            "read": {"method": "GET"},
            "write": {"params_schema": {"properties": {"password": {"type": "string"}}}},
            "ask": {"approval_required": True},
        },
    }
    proxied = {
        "by-proxy": {"base_url": f"{url}/ok", "proxy": f"http://me:{S.proxy}@{outside}"},
        "by-tunnel": {"base_url": f"https://{outside}", "proxy": f"http://me:{S.proxy}@{outside}"},
        "no-proxy": {"base_url": url, "proxy": NOWHERE.replace("//", f"//me:{S.proxy}@")},
    }
    external = {"secret": S.external_secret, "headers": {"X-Api-Key": S.external_header}}
    return {
        "data_dir": "data",
        "service_token": S.service_token,
        "registry": {"listen": f"127.0.0.1:{free_port()}"},
        "router": {
            "listen": f"127.0.0.1:{free_port()}",
            "max_attempts": 1,
            "rate_limit_store": f"redis://default:{S.redis}@127.0.0.1:{redis_port}",
            "intent": {"llm": {"base_url": f"{url}/babbles", "model": "m", "api_key": S.llm}},
        },
        "agents": [
            {"id": "on-call", "token": S.operator, "roles": ["operator"]},
            {"id": "worker", "tokens": [S.old_token, S.new_token], "allowed_targets": ["*"]},
            {"id": "hashed", "token_sha256": hashlib.sha256(S.hashed_token.encode()).hexdigest()},
            {"id": "former", "token": S.disabled_token, "enabled": False},
        ],
        "jwt": {"issuer": "us", "audience": "us", "key": S.jwt_key},
        "webhooks": [
            {"url": f"{each}?key={S.webhook_url}", "secret": S.webhook_secret}
            for each in places.values()
        ],
        "targets": [
            *(
                {"id": name, "base_url": f"{each}?api_key={S.target_query}", **target}
                for name, each in places.items()
            ),
            *({"id": name, **each, **target} for name, each in proxied.items()),
            {"id": "limited", "base_url": f"{url}/ok", "rate_limit": "9/second", **target},
        ],
        "external_agents": [
            *(
                {"agent_id": f"{kind}-{name}", kind: f"{each}?key={S.external_query}", **external}
                for name, each in places.items()
                for kind in ("a2a", "mcp")
            ),
            {
                "agent_id": "program",
                "mcp_command": [sys.executable, "-c", TELLTALE, "--token", S.external_option],
                "env": {"API_KEY": S.external_env},
            },
        ],
    }


class Services:
    """Both in one process. `said` gathers every reply, with what was asked."""

    def __init__(self, folder, settings):
        self.settings, self.path, self.said = settings, folder / "server.yaml", []
        self.urls = {name: f"http://{settings[name]['listen']}" for name in ("registry", "router")}
        self.path.write_text(yaml.safe_dump(settings))
        command = [sys.executable, "-m", "agent_reach.server", "--config", str(self.path)]
        careless = ["sh", "-c", 'umask 0; exec "$@"', "sh", *command]
        self.process = Process(careless, folder / "log", os.environ, self.urls["router"])

    def ask(self, service, method, path, body=None, token=S.operator, headers=None):
        reply = send(self.urls[service], method, path, body, token, headers)
        self.said.append((f"{method} {path}", f"{reply.headers}{reply.body.decode()}"))
        return reply

    def leaks(self):
        lines = [("the log", line) for line in self.process.log.splitlines()]
        return {
            (found[0], where, text[max(found.start() - 150, 0) : found.end()])
            for where, text in [*lines, *self.said]
            for found in re.finditer(rf"hush-\w+|{PROXY_LOGIN[:16]}", text)
        }


def make_calls(services):
    for target in [*services.settings["targets"], {"id": "misspelt"}]:
        for action in ("read", "write"):
            body = {"action": action, "params": {"password": S.redacted}}
            path = f"/reach/{target['id']}"
            call = send(services.urls["router"], "POST", path, body, S.new_token).json
            result = str(call.pop("result", "")).replace(S.redacted, "")  # its caller gets it whole
            services.said.append((path, f"{call}{result}"))
    for action in ("ask", "unknown"):
        body = {"action": action, "params": {"password": S.redacted}}
        services.ask("router", "POST", "/reach/ok", body, S.new_token)
    body = {"action": "write", "params": {"password": [S.redacted]}}
    assert send(services.urls["router"], "POST", "/reach/ok", body, S.new_token).status == 422


def run_tasks(services, outside):
    for number, manner in enumerate(MANNERS):
        for transport in ("http", "link"):
            name = f"{manner}-{transport}"
            offered = manifest(
                "worker",
                skill(name, description=f"count the sheep in field {number}"),
                endpoint=f"http://{outside}/{manner}/{transport}",
                transport=transport,
                auth_token=S.auth_token,
            )
            assert (
                services.ask("registry", "POST", "/v1/agents", offered, S.old_token).status == 201
            )
            services.ask("router", "POST", "/v1/tasks", {"skill_id": name, "timeout_sec": 0.5})
    services.ask("router", "POST", "/v1/route", {"intent": "count the sheep"})


def show_tokens(services):
    claims = {"iss": "us", "aud": "us", "sub": "worker", "exp": time.time() + 600}
    good, forged = jwt.encode(claims, S.jwt_key), jwt.encode(claims, S.unknown_token)
    tokens = {good: 200, S.hashed_token: 200, S.disabled_token: 403}
    for token, status in (tokens | dict.fromkeys([forged, S.unknown_token], 401)).items():
        assert services.ask("router", "GET", "/v1/tasks", token=token).status == status
        services.ask("router", "POST", "/reach/ok", token=token)
        services.said.append(("sign-in", Visitor(services.urls["registry"]).sign_in(token).text))
    visitor = Visitor(services.urls["registry"])
    services.said.append(("sign-in", f"{visitor.sign_in(S.operator).body}{visitor.cookies}"))


def send_broken_requests(services):
    for line in (f"Authorization : Bearer {S.operator}", f"Authorization: Bearer {S.operator}\0"):
        request = f"GET /v1/tasks HTTP/1.1\r\nHost: localhost\r\n{line}\r\n\r\n".encode()
        assert send_raw(services.urls["router"], request).status == 400  # quoted to its sender


def reload_badly(services):
    good = services.path.read_text()
    for broken in (good.replace(S.service_token, S.unknown_token), f'{good}\n"{S.operator}'):
        services.path.write_text(broken)
        assert services.ask("router", "POST", "/v1/admin/reload").problem == (422, "bad_settings")
    services.path.write_text(good)


def look_everywhere(services):
    def ids(service, kind, key):
        items = services.ask(service, "GET", f"/v1/{kind}?limit=1000").json["items"]
        return {item[key] for item in items}

    known = {
        "agents": ids("registry", "agents", "agent_id"),
        "tasks": ids("router", "tasks", "task_id"),
        "calls": ids("router", "calls", "call_id"),
    }
    known["versions"] = known["agents"]
    with cluster_with_routes({}) as bare:
        routes = bare.routes
    for service in routes:
        for method, path in routes[service]:
            kind = re.search(r"(\w+)/\{id\}", path)
            for its_id in (
                (known.get(kind[1], ["none"]) if kind else [""]) if method == "GET" else []
            ):
                reply = services.ask(service, method, filled(path, its_id))
                assert reply.status < 500, path
    for path, method in [("/mcp", "tools/list"), ("/a2a", "ListTasks")]:
        body = {"jsonrpc": "2.0", "id": 1, "method": method}
        accept = dict.fromkeys(["Accept", "Content-Type"], "application/json")
        assert "result" in services.ask("router", "POST", path, body, S.new_token, accept).json


def test_no_secret_shows_and_stored_files_are_private(tmp_path, program):
    program("redis-server")
    (tmp_path / "data").mkdir(mode=0o755)
    with quoting() as (outside, heard), Redis() as redis:
        services = Services(tmp_path, settings_with_secrets(outside, redis.port))
        try:
            services.process.start()
            external = len(services.settings["external_agents"])
            agents = "registry", "GET", "/v1/agents"
            wait_until(lambda: len(services.ask(*agents).json["items"]) == external, 90, 0.5)
            make_calls(services)
            run_tasks(services, outside)
            show_tokens(services)
            send_broken_requests(services)
            reload_badly(services)
            redis.stop()
            services.ask("router", "POST", "/reach/limited", {"action": "read"}, S.new_token)
            look_everywhere(services)
            wait_until(lambda: all(each in str(heard) for each in SENT_OUT))
            modes = {each.name: each.stat().st_mode & 0o777 for each in tmp_path.glob("data/*")}
            assert services.process.terminate() == 0
        finally:
            services.process.kill()

    assert not (leaks := services.leaks()), "\n".join(map(str, sorted(leaks)))
    assert {"journal.sqlite-wal", "registry.checkpoint", "router.snapshot"} <= modes.keys()
    assert modes == dict.fromkeys(modes, 0o600)


SLIPS = '"{}', "{}: x", "[{}", "{{}}", "{}\n{}", '"{}\\n x"', "{} x", "*{}", "!{} y", "${{}"


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_of_the_hand_at_a_secret_is_reported_without_it(slip):
    full = settings_with_secrets("127.0.0.1:1", 1)
    few = {
        "webhooks": full["webhooks"][:1],
        "targets": [full["targets"][-2] | {"actions": None}],
        "external_agents": full["external_agents"][-2:],
    }
    details = []
    for section, value in (full | few).items():
        text = yaml.safe_dump({section: value})
        for at in re.finditer(r"\S*hush-\S*", text):
            typed = text[: at.start()] + slip.replace("{}", at[0]) + text[at.end() :]
            try:
                settings_file.parse(typed.encode(), "server.yaml", {})
            except SettingsError as error:
                details.append(error.detail)

    assert details
    assert [each for each in details if "hush-" in each] == []


@pytest.mark.parametrize(
    ("journal", "words"),
    [
        ("postgresql://me:{secret}@127.0.0.1:{port}/journal", "journal_lost.*refused"),
        ("postgresql://me:{secret}/x@127.0.0.1:{port}/journal", "^Error: .*journal"),
    ],
    ids=["refused", "unescaped"],
)
def test_a_journal_that_cannot_be_used_is_reported_without_its_password(tmp_path, journal, words):
    url = journal.format(secret=S.journal, port=free_port())
    listen = {"listen": f"127.0.0.1:{free_port()}"}
    router = {"listen": f"127.0.0.1:{free_port()}", "journal": url}
    services = Services(tmp_path, {"registry": listen, "router": router})
    try:
        services.process.start(wait=False)
        wait_until(lambda: re.search(words, services.process.log, re.M), 60)
    finally:
        services.process.kill()

    assert services.leaks() == set()


def test_a_journal_that_works_and_then_breaks_keeps_its_password_too(tmp_path, postgres):
    url = postgres.new_journal()
    router = {"listen": f"127.0.0.1:{free_port()}", "journal": url.replace("@", f":{S.journal}@")}
    services = Services(
        tmp_path, {"registry": {"listen": f"127.0.0.1:{free_port()}"}, "router": router}
    )
    submit = "router", "POST", "/v1/tasks", {"tags": ["nobody"]}
    try:
        services.process.start()
        assert services.ask(*submit).status == 200
        postgres.sql("ALTER TABLE tasks RENAME TO lost", url)
        assert services.ask(*submit).problem == (503, "journal_unavailable")
        for path in ("/readyz", "/metrics", "/v1/tasks"):
            services.ask("router", "GET", path)
        services.ask("registry", "GET", "/tasks")
        wait_until(lambda: "journal_lost" in services.process.log)
    finally:
        services.process.kill()

    assert services.leaks() == set()
