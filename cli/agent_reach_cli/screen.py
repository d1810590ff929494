"""Where all output goes. A string is only ever text here, never markup or escape codes.

rich's own tables cut or fold whatever does not fit, and an id in two pieces cannot be copied. Here
only one column of a table gives way. If that is not enough, the line is left for the terminal to
wrap, which keeps it whole when it is selected.
"""

import os
import shlex
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from agent_reach_cli.escapes import exact_json, one_line, sanitize

Cell = str | Text

_GAP = "  "
_NARROWEST = 12
_WIDTH_OF_A_PIPE = 400


def styled(text: str, style: str) -> Text:
    return Text(one_line(text), style)


def _text(cell: Cell) -> Text:
    return cell if isinstance(cell, Text) else styled(cell, "")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which here means that a task failed


class Screen:
    def __init__(self, *, stderr: bool = False) -> None:
        self._console = _Console(stderr=stderr, soft_wrap=True)
        is_bounded = self._console.is_terminal or "COLUMNS" in os.environ
        self._width = self._console.width if is_bounded else _WIDTH_OF_A_PIPE
        self._is_blank = True
        self._in_mid_line = False

    def line(self, *parts: Cell) -> None:
        text = Text.assemble("\n" * self._in_mid_line, *map(_text, parts))
        text.rstrip()
        self._console.print(text)
        self._is_blank = self._in_mid_line = False

    def gap(self) -> None:
        if not self._is_blank:
            self.line()

    def rule(self) -> None:
        self.line(styled("_" * min(self._width, 80), "dim"))

    def heading(self, *parts: Cell) -> None:
        self.gap()
        self.line(Text.assemble(*map(_text, parts), style="bold"))

    def flow(self, text: str, style: str = "") -> None:
        """Text with its own line breaks, which may come a piece at a time."""
        if text:
            self._console.print(Text(sanitize(text), style), end="")
            self._is_blank, self._in_mid_line = False, not text.endswith("\n")

    def stream(self, piece: str) -> None:
        """A piece of an agent's text. Each line is marked, so that none can pass for ours."""
        for line in sanitize(piece).splitlines(keepends=True):
            self.flow(line if self._in_mid_line else f"| {line}", "italic")

    def end_flow(self) -> None:
        if self._in_mid_line:
            self.flow("\n")

    def quote(self, text: str) -> None:
        """Lines that are set in, so that none can pass for ours."""
        self.flow(textwrap.indent(sanitize(text).rstrip("\n"), "  ") + "\n")

    def hanging(self, lead: Sequence[Cell], text: Cell) -> None:
        """`text` is wrapped beside `lead`, and only between words."""
        start, rest = Text.assemble(*map(_text, lead)), _text(text)
        room = max(self._width - start.cell_len, _NARROWEST)
        lines = textwrap.wrap(rest.plain, room, break_long_words=False, break_on_hyphens=False)
        for index, each in enumerate(lines or [""]):
            self.line(" " * start.cell_len if index else start, Text(each, rest.style))

    def fields(self, pairs: Iterable[tuple[str, Cell | None]]) -> None:
        """Those that have a value."""
        shown = [(name, value) for name, value in pairs if value]
        width = max((len(name) for name, _ in shown), default=0)
        for name, value in shown:
            self.hanging([styled(name.ljust(width), "dim"), _GAP], value)

    def table(
        self,
        headers: Sequence[str],
        rows: Iterable[Sequence[Cell]],
        *,
        cut: bool = True,
        figures: int = 0,
    ) -> None:
        """With `cut`, the last column is cut to fit, so it must not hold an id.

        So many columns at the end hold `figures`, and are set to the right.
        """
        grid = [[styled(each, "dim") for each in headers], *(list(map(_text, r)) for r in rows)]
        for column in list(zip(*grid, strict=True))[len(headers) - figures :]:
            width = max(cell.cell_len for cell in column)
            for cell in column:
                cell.pad_left(width - cell.cell_len)
        widths = [max(cell_len(row[i].plain) for row in grid) for i in range(len(headers) - 1)]
        room = max(self._width - sum(widths) - len(_GAP) * len(widths), _NARROWEST)
        for *cells, last in grid:
            if cut:
                last.truncate(room, overflow="ellipsis")
            pads = (" " * (w - cell.cell_len) + _GAP for cell, w in zip(cells, widths, strict=True))
            self.line(*(part for pair in zip(cells, pads, strict=True) for part in pair), last)

    def command(self, *words: str, options: Sequence[str] = ()) -> None:
        """Something to copy and run."""
        self.line("  ", styled(command_line(*words, options=options), "cyan"))


def command_line(*words: str, options: Sequence[str] = ()) -> str:
    """Quoted for a POSIX shell. An id that looks like an option goes after `--`."""
    at = next((i for i, word in enumerate(words) if word.startswith("-")), None)
    rest = [] if at is None else ["--", *words[at:]]
    return shlex.join(["agent-reach", *words[:at], *options, *rest])


def print_json(value: Any) -> None:
    """Always as UTF-8, whatever the locale."""
    sys.stdout.buffer.write(exact_json(value).encode() + b"\n")
    sys.stdout.buffer.flush()
