"""The files that an agent is made of: those that it reads, and does not write.

Watching a folder would need a list of suffixes. It would miss a prompt or a library next door, and
restart the agent for its own output. Python's audit hook names each file that is opened instead.
"""

import os
import site
import stat
import sys
import sysconfig
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from agent_reach.net.tokens import FILE_VARIABLE
from agent_reach_cli.development.messages import Read, Stamp, Wrote

_MAX_FILES = 2000  # read, and written; each that is read is looked at before each hop
_NO_DIR_FD = -1  # with another, a name is relative to that folder
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT


def stamp_of(path: str) -> Stamp:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return (found.st_ino, found.st_size, found.st_mtime_ns) if stat.S_ISREG(found.st_mode) else ()


class Sources:
    def __init__(self) -> None:
        self._stamps: dict[str, Stamp] = {}  # as each was when it was first read
        self._written: dict[str, None] = {}  # the oldest first

    def note(self, use: Read | Wrote) -> bool:
        """Says whether that is news."""
        path = use.path
        if path in self._written:
            return False
        if isinstance(use, Wrote):
            self._stamps.pop(path, None)
            self._written[path] = None
            if len(self._written) > _MAX_FILES:
                self._written.pop(next(iter(self._written.copy())), None)
            return True
        if path in self._stamps or (len(self._stamps) >= _MAX_FILES and not path.endswith(".py")):
            return False
        self._stamps[path] = use.stamp
        return True

    def changed(self) -> list[str]:
        found = [path for path, stamp in self._stamps.copy().items() if stamp_of(path) != stamp]
        return [path for path in found if path in self._stamps]  # a thread may have begun to write

    def folders(self) -> set[str]:
        return {*filter(os.path.isdir, {os.path.dirname(path) for path in self._stamps})}


def track(sources: Sources, on_news: Callable[[Read | Wrote], None]) -> None:
    """From now on, note the files that this process opens."""
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    foreign = tuple(os.path.join(each, "") for each in (*installed, "/proc", "/sys", "/dev"))
    token_file = os.path.abspath(os.environ.get(FILE_VARIABLE, "/"))

    def own(name: Any) -> str | None:
        try:
            path = os.path.abspath(os.fsdecode(name))
        except (TypeError, OSError):  # a descriptor, or the working directory has gone
            return None
        is_foreign = path.startswith(foreign) or path == token_file
        return None if is_foreign or "__pycache__" in Path(path).parts else path

    def note(name: Any, *, writes: bool) -> None:
        if path := own(name):
            use = Wrote(path) if writes else Read(path, stamp_of(path))
            if use != Read(path, ()) and sources.note(use):
                on_news(use)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            note(args[0], writes=bool(args[2] & _WRITING))
        elif event in ("os.truncate", "sqlite3.connect") or (
            event == "os.remove" and args[1] == _NO_DIR_FD
        ):
            note(args[0], writes=True)
        elif event == "os.rename":
            note(args[0], writes=True)
            note(args[1], writes=True)

    cached_code = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> Any:
        """Bytecode is dated to the second, so a quick edit of the same length would go unseen."""
        if not own(loader.path):
            return cached_code(loader, name)
        return loader.source_to_code(loader.get_data(loader.path), loader.path)

    SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]
    sys.addaudithook(audit)
