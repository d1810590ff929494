"""A phrase to plant, and ways to look for it."""

import contextlib
import sqlite3
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from agent_reach_router.journal.migrations import TABLES
from benchmarks.servers import find_program
from tests.router.tasks.stage import identities

PHRASE = "xylophonequagga"
LARGE = f"{PHRASE} " * 400  # so it is stored apart from its record
ANYWHERE = {"allowed_targets": ["*"]}
PEOPLE = identities(
    alice={"roles": ["caller"], "budget": {"cost": 100, "per": "month"}, **ANYWHERE},
    bob={"roles": ["caller"], **ANYWHERE},
    worker=ANYWHERE,
    admin={"roles": ["operator"], **ANYWHERE},
)
_GREP = """import pathlib, sys
for path in pathlib.Path(sys.argv[1]).rglob("*"):
    if path.is_file() and sys.argv[2].encode() in path.read_bytes():
        print(path.name)"""


def files_with(phrase, folder):
    """In another process, since closing a file here would drop SQLite's locks on it."""
    command = [sys.executable, "-S", "-c", _GREP, folder, phrase]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()


def has(text, phrase=PHRASE):
    """PostgreSQL prints bytes in hex."""
    return phrase in text or phrase.encode().hex() in text


@dataclass
class Site:
    cluster: object
    data_dir: Path
    journal_url: str
    postgres: object

    def sql(self, text):
        if self.postgres:
            lines = self.postgres.sql(text, self.journal_url).splitlines()
            return [tuple(line.split("|")) for line in lines]
        with contextlib.closing(sqlite3.connect(self.data_dir / "journal.sqlite")) as journal:
            return [tuple(map(str, row)) for row in journal.execute(text)]

    def count(self, rows):
        return int(self.sql(f"SELECT count(*) FROM {rows}")[0][0])

    def tables(self):
        """As the database has them, without those that SQLite makes for a full-text index."""
        listed = "SELECT name FROM sqlite_master WHERE type = 'table'"
        if self.postgres:
            listed = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
        names = {name for (name,) in self.sql(listed)}
        return {each for each in names if each in TABLES or "_terms_" not in each}

    def tables_with(self, phrase=PHRASE):
        return {
            name for name in self.tables() if has(str(self.sql(f"SELECT * FROM {name}")), phrase)
        }

    def traces(self, phrase=PHRASE):
        """The files under `data_dir` that have it, and PostgreSQL's dump if that does."""
        found = files_with(phrase, self.data_dir)
        if self.postgres:
            url, _, schema = self.journal_url.partition("?search_path=")
            command = [
                Path(find_program("initdb")).resolve().with_name("pg_dump"),
                "-n",
                schema,
                url,
            ]
            dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
            found += ["pg_dump"] * has(dump, phrase)
        return found
