"""PostgreSQL, PgBouncer and Redis from the programs on this machine, on free loopback ports."""

import glob
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from benchmarks.ports import free_port
from benchmarks.processes import wait_until


def find_program(name):
    """Debian keeps PostgreSQL's servers, and nginx, off a user's PATH."""
    elsewhere = [*sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True), "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *elsewhere]))


class Server:
    """Started for the length of a `with` block, within which it may be stopped and started."""

    user = None
    start_sec = 60

    def __init__(self):
        self.port, self.popen = free_port(), None

    def __enter__(self):
        self.dir = Path(tempfile.mkdtemp())
        if self.user:
            shutil.chown(self.dir, self.user)
        self.prepare()
        try:
            return self.start()
        except TimeoutError:
            self.__exit__()
            raise

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self.dir)

    def prepare(self):
        pass

    def start(self):
        with (self.dir / "log").open("ab") as log:
            self.popen = subprocess.Popen(
                self.command(), stdout=log, stderr=log, user=self.user, cwd=self.dir
            )
        wait_until(self._has_started, timeout=self.start_sec)
        return self

    def stop(self, how=signal.SIGTERM):
        self.popen.send_signal(how)
        self.popen.wait()

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _has_started(self):
        if self.popen.poll() is not None:
            raise RuntimeError(f"{self.popen.args} exited:\n{(self.dir / 'log').read_text()}")
        return self.is_ready()


class Postgres(Server):
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root

    def __init__(self, flush=True):
        super().__init__()
        self._flush, self._numbers = flush, itertools.count()
        self._programs = Path(find_program("initdb")).resolve().parent
        self._url = f"postgresql://reach@127.0.0.1:{self.port}/postgres"

    def prepare(self):
        command = [self._programs / "initdb", "-D", "data", "-U", "reach", "-A", "trust", "-N"]
        command += ["-E", "UTF8", "--locale=C"]
        subprocess.run(command, check=True, capture_output=True, user=self.user, cwd=self.dir)

    def command(self):
        settings = "listen_addresses=127.0.0.1", "unix_socket_directories=", f"fsync={self._flush}"
        options = [word for each in settings for word in ("-c", each)]
        return [self._programs / "postgres", "-D", "data", "-p", str(self.port), *options]

    def is_ready(self):
        command = [self._programs / "pg_isready", "-q", "-d", self._url]
        return subprocess.run(command).returncode == 0

    def stop(self, how=signal.SIGINT):
        """SIGINT is a fast shutdown. SIGQUIT is a crash, from which it must recover."""
        super().stop(how)

    def sql(self, text, journal=None):
        """In the schema of a journal, if its URL is given."""
        url = (journal or self._url).replace("?search_path=", "?options=-csearch_path%3D")
        command = [self._programs / "psql", "-XAtqc", text, url]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def new_journal(self):
        """The URL of an empty one, in a schema of its own."""
        name = f"journal_{next(self._numbers)}"
        self.sql(f"CREATE SCHEMA {name}")
        return f"{self._url}?search_path={name}"

    def new_database(self):
        """The same in a database of its own, which takes longer to make."""
        name = f"journal_{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name}")
        return self._url.removesuffix("postgres") + name


class Standby(Postgres):
    """A streaming replica of a running server."""

    def __init__(self, primary):
        super().__init__(primary._flush)
        self._primary = primary

    def prepare(self):
        command = [self._programs / "pg_basebackup", "-D", "data", "-R", "-N", "-c", "fast"]
        subprocess.run(
            [*command, "-d", self._primary._url], check=True, user=self.user, cwd=self.dir
        )

    def promote(self):
        """Once it has all that the primary has written, as with synchronous replication."""
        written = self._primary.sql("SELECT pg_current_wal_flush_lsn()")
        wait_until(lambda: self.sql(f"SELECT pg_last_wal_receive_lsn() >= '{written}'") == "t")
        self.sql("SELECT pg_promote()")


class PgBouncer(Server):
    """In transaction mode, with its sessions given out in turn so that no client keeps one."""

    user = Postgres.user

    def __init__(self, postgres):
        super().__init__()
        self._postgres = postgres

    def prepare(self):
        (self.dir / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self._postgres.port} user=reach\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\n"
            "unix_socket_dir =\nauth_type = any\npool_mode = transaction\nserver_round_robin = 1\n"
        )

    def command(self):
        return [find_program("pgbouncer"), "pgbouncer.ini"]

    def stop(self, how=signal.SIGKILL):
        """After other signals, some versions wait for their clients."""
        super().stop(how)


class Redis(Server):
    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}"

    def command(self):
        options = ["--port", str(self.port), "--bind", "127.0.0.1", "--save", ""]
        return [find_program("redis-server"), *options]
