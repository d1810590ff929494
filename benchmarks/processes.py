"""Real processes on loopback, for the benchmarks and the tests. Each is ended by its own id."""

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

ROOT = Path(__file__).parent.parent


def free_port():
    """From below the range that the kernel hands out, so it stays free during a restart."""
    while True:
        port = 15_000 + int.from_bytes(os.urandom(2)) % 15_000
        try:
            socket.create_server(("127.0.0.1", port)).close()
            return port
        except OSError:
            continue


def wait_until(condition, timeout=20.0, every=0.02):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not true after {timeout} s: {condition}")
        time.sleep(every)
    return value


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
            wait_until(self.is_ready, timeout=60)
        return self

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
    """A registry and routers that share one journal, each in a process, and any other programs."""

    def __init__(self, settings=None, routers=1):
        self._settings, self._router_count = settings or {}, routers
        self._processes = []

    def __enter__(self):
        self._temporary = tempfile.TemporaryDirectory()
        self.dir = Path(self._temporary.name)
        registry_port, *router_ports = (free_port() for _ in range(1 + self._router_count))
        self.registry_url = f"http://127.0.0.1:{registry_port}"
        self.router_urls = [f"http://127.0.0.1:{port}" for port in router_ports]
        self.env = {
            **{key: value for key, value in os.environ.items() if "AGENT_REACH" not in key},
            "AGENT_REACH_REGISTRY": self.registry_url,
            "AGENT_REACH_ROUTER": ",".join(self.router_urls),
        }
        try:
            self.registry = self._service("registry", registry_port)
            self.routers = [self._service("router", port) for port in router_ports]
        except BaseException:
            self.__exit__()
            raise
        self.router, self.router_url = self.routers[0], self.router_urls[0]
        return self

    def __exit__(self, *exc_info):
        for process in self._processes:
            process.kill()
        self._temporary.cleanup()

    def instances(self):
        """What the registry lists."""
        with urllib.request.urlopen(f"{self.registry_url}/v1/agents", timeout=10) as reply:
            return json.load(reply)["items"]

    def python(self, *args, env=None, url=None):
        return self.run([sys.executable, *map(str, args)], env, url)

    def run(self, args, env=None, url=None):
        """With a `url`, this waits for its /readyz."""
        log_path = self.dir / f"process-{len(self._processes)}.log"
        self._processes.append(Process(args, log_path, self.env | (env or {}), url))
        return self._processes[-1].start()

    def _service(self, name, port):
        """The registry keeps its data in `dir/registry`, and the routers in `dir/router`."""
        own = {"listen": f"127.0.0.1:{port}"}
        if name == "router":
            own["registry_urls"] = [self.registry_url]
        settings = {**self._settings, "data_dir": name, name: self._settings.get(name, {}) | own}
        path = self.dir / f"{name}-{port}.yaml"
        path.write_text(yaml.safe_dump(settings))
        url = f"http://127.0.0.1:{port}"
        process = self.python("-m", "agent_reach.server", "--config", path, "--only", name, url=url)
        process.config_path = path
        return process
