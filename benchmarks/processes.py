"""Real processes on loopback, for the benchmarks and the tests. Each is ended by its own id."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from pathlib import Path

import yaml

from benchmarks.ports import free_port

ROOT = Path(__file__).parent.parent


def require_loopback_only(page):
    """Exits unless loopback is the only network. `page` says how to arrange that."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit(f"run this in a network namespace of its own; see {page}")


def wait_until(condition, timeout=20.0, every=0.02):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not true after {timeout} s: {condition}")
        time.sleep(every)
    return value


def family(pid):
    """The fields of /proc/PID/stat that follow the name, for a process and its children. Linux."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # it has just ended
            fields = path.read_text().rpartition(")")[2].split()
            if str(pid) in (path.parent.name, fields[1]):
                found[int(path.parent.name)] = fields
    return found


def cpu_sec(pid):
    """What a process has used so far, with its children, living or dead."""
    ticks = sum(int(each) for fields in family(pid).values() for each in fields[11:15])
    return ticks / os.sysconf("SC_CLK_TCK")


def idle_cpu_percent(processes, seconds):
    """Of a core, for each, while it is asked nothing."""
    before = [cpu_sec(each.popen.pid) for each in processes]
    time.sleep(seconds)
    used = [cpu_sec(each.popen.pid) - then for each, then in zip(processes, before, strict=True)]
    return [100 * each / seconds for each in used]


class Process:
    """A program that can be killed and started again. Its output goes to a file."""

    def __init__(self, args, log_path, env, url=None):
        self.args, self.log_path, self.env, self.url = args, log_path, env, url
        self.popen = None

    def start(self, wait=True):
        with self.log_path.open("ab") as log:
            self.popen = subprocess.Popen(
                self.args, stdout=log, stderr=log, stdin=subprocess.DEVNULL, env=self.env, cwd=ROOT
            )
        if wait and self.url:
            self.wait_until_ready()
        return self

    def wait_until_ready(self):
        wait_until(self.is_ready, timeout=60)

    def is_ready(self):
        if self.popen.poll() is not None:
            raise RuntimeError(f"{self.args} exited:\n{self.log[-3000:]}")
        try:
            with urllib.request.urlopen(f"{self.url}/readyz", timeout=2):
                return True
        except OSError:
            return False

    @property
    def log(self):
        return self.log_path.read_text()

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def terminate(self, timeout=60):
        """SIGTERM. Returns the exit code."""
        self.popen.terminate()
        return self.popen.wait(timeout)

    def freeze(self):
        self.popen.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.popen.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self):
        self.popen.send_signal(signal.SIGCONT)

    def memory_mib(self, field="VmRSS"):
        """Linux only. VmHWM is the peak."""
        status = Path(f"/proc/{self.popen.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) / 1024

    def metric(self, name):
        """A service's, if it has no labels. The name is without the prefix that all share."""
        with urllib.request.urlopen(f"{self.url}/metrics", timeout=60) as reply:
            return float(reply.read().decode().split(f"\nagent_reach_{name} ")[1].split()[0])


class Ledger:
    """Lines that many processes append to, and that outlast a kill: what really happened."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def add(self, line):
        with self.path.open("ab", buffering=0) as file:
            file.write(f"{line}\n".encode())

    def counts(self):
        return Counter(self.path.read_text().splitlines())


class Deployment:
    """Registries that are peers, routers that share a journal, and any other programs."""

    def __init__(self, settings=None, routers=1, registries=1, workers=1):
        self._settings, self._counts, self._workers = settings or {}, (registries, routers), workers
        self._processes = []

    def __enter__(self):
        self._temporary = tempfile.TemporaryDirectory()
        self.dir = Path(self._temporary.name)
        self.registry_urls, self.router_urls = (
            [f"http://127.0.0.1:{free_port()}" for _ in range(count)] for count in self._counts
        )
        self.env = {
            **{key: value for key, value in os.environ.items() if "AGENT_REACH" not in key},
            "AGENT_REACH_REGISTRY": ",".join(self.registry_urls),
            "AGENT_REACH_ROUTER": ",".join(self.router_urls),
        }
        try:
            self.registries = [self._registry(*each) for each in enumerate(self.registry_urls)]
            self.routers = [self._router(url) for url in self.router_urls]
            for process in self._processes:
                process.wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        self.registry, self.registry_url = self.registries[0], self.registry_urls[0]
        self.router, self.router_url = self.routers[0], self.router_urls[0]
        return self

    def __exit__(self, *exc_info):
        for process in self._processes:
            process.kill()
        self._temporary.cleanup()

    def instances(self):
        """What the first registry lists, up to a thousand."""
        url = f"{self.registry_url}/v1/agents?limit=1000"
        with urllib.request.urlopen(url, timeout=10) as reply:
            return json.load(reply)["items"]

    def python(self, *args, env=None, url=None):
        return self.run([sys.executable, *map(str, args)], env, url)

    def run(self, args, env=None, url=None, wait=True):
        """With a `url`, this waits for its /readyz."""
        log_path = self.dir / f"process-{len(self._processes)}.log"
        self._processes.append(Process(args, log_path, self.env | (env or {}), url))
        return self._processes[-1].start(wait)

    def _registry(self, number, url):
        """The first keeps its data in `dir/registry`, the next in `dir/registry1`, and so on."""
        peers = {"peers": self.registry_urls} if len(self.registry_urls) > 1 else {}
        own = {"router_urls": self.router_urls, **peers, **self._settings.get("registry", {})}
        return self._service("registry", url, f"registry{number or ''}", own)

    def _router(self, url):
        own = {"registry_urls": self.registry_urls}
        return self._service("router", url, "router", own, "--workers", str(self._workers))

    def _service(self, name, url, data_dir, own, *options):
        own = self._settings.get(name, {}) | own | {"listen": url.removeprefix("http://")}
        path = self.dir / f"{name}-{url.rpartition(':')[2]}.yaml"
        path.write_text(yaml.safe_dump({**self._settings, "data_dir": data_dir, name: own}))
        command = [sys.executable, "-m", "agent_reach.server", "--config", str(path)]
        process = self.run([*command, "--only", name, *options], url=url, wait=False)
        process.config_path = path
        return process
