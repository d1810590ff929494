"""One large file from a caller to an agent to a target: each process's growth in memory.

    python -m benchmarks.files [--mib 1024] [--weed PATH]

With `--weed`, the store is SeaweedFS's S3 server. benchmarks/README.md says how to run that with
loopback as the only network.
"""

import argparse
import contextlib
import hashlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from aiohttp import web

from agent_reach import AgentRuntime, Client, File, Hop, InvalidRequest, NotFound, Task
from benchmarks.ports import free_port
from benchmarks.processes import Deployment, Process, require_loopback_only, wait_until

MIB = 2**20
KEYS = {"access_key_id": "benchmark", "secret_access_key": "benchmark-only", "region": "us-east-1"}


def target(port):
    async def receive(request):
        part, digest = await (await request.multipart()).next(), hashlib.sha256()
        while chunk := await part.read_chunk(MIB):
            digest.update(chunk)
        return web.json_response(digest.hexdigest())

    async def ready(request):
        return web.Response()

    app = web.Application()
    app.add_routes([web.post("/", receive), web.get("/readyz", ready)])
    web.run_app(app, host="127.0.0.1", port=port, print=None)


def agent():
    runtime = AgentRuntime("archivist", token="archivist")

    @runtime.skill(timeout_sec=900)
    def archive(scan: File, hop: Hop) -> str:
        """It takes the file in, and passes on a copy, so that each way is measured."""
        with tempfile.TemporaryDirectory() as folder:
            copy = hop.upload(hop.download(scan, to=folder))
        return hop.reach("archive", "add", {"scan": copy}).data

    runtime.run()


@contextlib.contextmanager
def seaweed(program):
    """Gives `router.files`."""
    require_loopback_only("benchmarks/README.md")
    with tempfile.TemporaryDirectory() as folder:
        options = "-ip=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=1024"
        keys = {"accessKey": KEYS["access_key_id"], "secretKey": KEYS["secret_access_key"]}
        identity = {"name": "benchmark", "credentials": [keys], "actions": ["Admin"]}
        (config := Path(folder, "s3.json")).write_text(json.dumps({"identities": [identity]}))
        options += (f"-s3.config={config}",)
        command = [program, "server", "-s3", f"-dir={folder}", "-volume.max=20", *options]
        server, url = Process(command, Path(folder, "log"), None).start(), "http://127.0.0.1:8333"

        def is_listening():
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", 8333)):
                return True

        try:
            wait_until(is_listening, timeout=90, every=0.5)
            shell, order = (
                [program, "shell", "-master=127.0.0.1:9333"],
                b"s3.bucket.create -name files",
            )
            subprocess.run(shell, input=order + b"\n", capture_output=True, check=True, timeout=60)
            yield {"store": "s3://files/benchmark", "options": {"endpoint": url, **KEYS}}
        finally:
            server.kill()


def memory_mib(pid, field):
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def write_random(path, mib):
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for _ in range(mib):
            file.write(chunk := os.urandom(MIB))
            digest.update(chunk)
    return digest.hexdigest()


def refusal_ms(client, path):
    with path.open("ab") as file:
        file.write(b"!")
    began = time.monotonic()
    try:
        client.upload(path)
    except InvalidRequest as error:
        if error.code == "file_too_large":
            return (time.monotonic() - began) * 1000
    sys.exit("one byte more was not refused")


def measure(mib, files):
    port = free_port()
    add = {"encoding": "multipart"}
    names = "caller", "stranger", "archivist"
    settings = {
        "service_token": "between-services",
        "agents": [{"id": it, "token": it, "allowed_targets": ["archive"]} for it in names],
        "targets": [
            {"id": "archive", "base_url": f"http://127.0.0.1:{port}", "actions": {"add": add}}
        ],
        "router": {"files": files},
        "limits": {"max_file_bytes": mib * MIB},
    }
    with Deployment(settings) as site, Client(site.router_url, token="caller") as client:
        pids = {"caller": os.getpid(), "router": site.router.popen.pid}
        pids["agent"] = site.python("-m", __spec__.name, "--as", "agent").popen.pid
        url = f"http://127.0.0.1:{port}"
        pids["target"] = site.python("-m", __spec__.name, "--as", port, url=url).popen.pid
        digest = write_random(path := site.dir / "scan.bin", mib)
        wait_until(
            lambda: client.submit_task(Task(skill_id="archive")).reasons[0].agent_id, every=0.2
        )
        before = {name: memory_mib(pid, "VmRSS") for name, pid in pids.items()}

        began = time.monotonic()
        scan = client.upload(path)
        upload_sec = time.monotonic() - began
        done = client.submit_task(Task(skill_id="archive", payload={"scan": scan}, timeout_sec=900))
        total_sec = time.monotonic() - began

        if done.output != digest:
            sys.exit(f"the target got other bytes: {done.state} {done.error}")
        with contextlib.suppress(NotFound), Client(site.router_url, token="stranger") as stranger:
            stranger.download(scan, to=os.devnull)
            sys.exit("another identity has read the file")
        print(f"{mib} MiB: uploaded in {upload_sec:.1f} s, at the target after {total_sec:.1f} s")
        print(f"one byte more: refused in {refusal_ms(client, path):.0f} ms")
        for name, pid in pids.items():
            growth = memory_mib(pid, "VmHWM") - before[name]
            print(f"{name}: {before[name]:.0f} MiB before, and at most {growth:.0f} MiB more")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--weed", metavar="PATH", help="SeaweedFS's program")
    parser.add_argument("--as", dest="part", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.part:
        return agent() if given.part == "agent" else target(int(given.part))
    with seaweed(given.weed) if given.weed else contextlib.nullcontext({}) as files:
        return measure(given.mib, files)


if __name__ == "__main__":
    main()
