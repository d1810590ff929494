"""The services as programs: how they start, what they log and how they stop."""

import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from agent_reach.protocol.errors import AgentReachError
from agent_reach_cli import launcher
from agent_reach_hosting.settings_file import parse
from benchmarks.ports import free_port
from benchmarks.processes import Process, wait_until
from tests.hosting.wire import NOWHERE, answering, register, send, send_raw

SERVE = [sys.executable, "-m", "agent_reach.server"]
ANY_PORTS = "registry: {listen: '127.0.0.1:0'}\nrouter: {listen: '127.0.0.1:0'}\n"
IDENTITY = "agents: [{id: worker, token: hush-identity}]\n"


def settings_in(folder, text):
    return parse(f"data_dir: {folder}\n{text}".encode(), "server.yaml", {})


def test_a_service_logs_json_with_task_ids_and_no_secrets_and_stops_on_sigterm(tmp_path):
    ports = free_port(), free_port()
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    both = SimpleNamespace(registry_url=urls[0], router_url=urls[1])
    (config := tmp_path / "server.yaml").write_text(
        f"registry: {{listen: '127.0.0.1:{ports[0]}'}}\n"
        f"router: {{listen: '127.0.0.1:{ports[1]}'}}\n"
        f"service_token: hush-service\n{IDENTITY}"
    )
    process = Process([*SERVE, "--config", config], tmp_path / "log", os.environ, both.router_url)
    try:
        process.start()
        with answering({"status": "done", "output": "hush-output"}) as (url, _):
            register(both, endpoint=url, auth_token="hush-agent", token="hush-identity")
            task = {"task_id": "t-1", "tags": ["work"], "payload": "hush-payload"}
            send(both.router_url, "POST", "/v1/tasks", task, "hush-identity")
        garbled = b"GET / HTTP/1.1\r\nAuthorization: Bearer hush-identity\x00\r\n\r\n"
        assert send_raw(both.router_url, garbled).status == 400
        with socket.create_connection(("127.0.0.1", ports[0])) as poller:
            version = send(urls[0], "GET", "/v1/snapshot", token="hush-service").json["version"]
            poller.sendall(
                f"GET /v1/snapshot?since={version}&wait=600 HTTP/1.1\r\nHost: a\r\n"
                "Authorization: Bearer hush-service\r\n\r\n".encode()
            )
            wait_until(lambda: "task_finished" in process.log and process.is_ready())
            assert process.terminate() == 0
            assert poller.recv(12) == b"HTTP/1.1 200"
    finally:
        process.kill()
    lines = {line["event"]: line for line in map(json.loads, process.log.splitlines())}
    finished = lines["task_finished"]
    assert (finished["task_id"], finished["state"]) == ("t-1", "succeeded")
    assert list(lines)[-1] == "stopped"
    assert "hush" not in process.log
    assert "Traceback" not in process.log


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("registry: {listen: '127.0.0.1:0'}\nrouter: {listen: '127.0.0.1:TAKEN'}", "router.listen"),
        (ANY_PORTS + "limit: {}", "line 3: unknown key 'limit'"),
        (ANY_PORTS + "data_dir: server.yaml", "data_dir"),
        (None, "cannot read"),
    ],
    ids=["taken port", "bad setting", "data_dir is a file", "no file"],
)
def test_a_start_that_cannot_work_says_why_in_one_line(tmp_path, text, words):
    config = tmp_path / "server.yaml"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        if text:
            config.write_text(text.replace("TAKEN", str(taken.getsockname()[1])))
        ended = subprocess.run(
            [*SERVE, "--config", config], capture_output=True, text=True, timeout=60
        )
    [line] = (ended.stdout + ended.stderr).splitlines()
    assert ended.returncode == 1
    assert words in line


@pytest.mark.parametrize(
    ("text", "only", "words"),
    [
        ("registry: {listen: '0.0.0.0:0'}", "registry", "listens on loopback only"),
        ("router: {listen: '[::]:0'}", "router", "listens on loopback only"),
        (ANY_PORTS + IDENTITY, "registry", "needs `service_token`"),
    ],
)
async def test_settings_that_would_leave_a_service_open_are_refused(tmp_path, text, only, words):
    with pytest.raises(AgentReachError, match=words):
        async with launcher.running(settings_in(tmp_path, text), only):
            pass


async def test_a_data_dir_that_takes_no_files_is_refused_at_the_start(tmp_path):
    # Permissions do not bind root, but a path too long to add a name to binds everyone.
    room = os.pathconf(tmp_path, "PC_PATH_MAX") - len(str(tmp_path)) - 4
    folder = str(tmp_path) + ("/" + "d" * 99) * (room // 100) + "/" + "d" * (room % 100)
    with pytest.raises(AgentReachError, match="data_dir"):
        async with launcher.running(settings_in(folder, ANY_PORTS), "registry"):
            pass


async def test_a_router_that_has_never_reached_its_registry_is_alive_but_not_ready(tmp_path, http):
    text = f"router: {{listen: '127.0.0.1:0', registry_urls: ['{NOWHERE}']}}"
    async with launcher.running(settings_in(tmp_path, text), "router") as urls:
        [url] = urls.values()
        assert (await http.get(f"{url}/healthz")).status == 200
        for reply in [
            await http.get(f"{url}/readyz"),
            await http.post(f"{url}/v1/route", json={"tags": ["work"]}),
        ]:
            assert reply.status == 503
            assert f"cannot reach the registry at {NOWHERE}" in (await reply.json())["detail"]
