"""The demo's three agents. They gather a folder's text files, analyse them and write a report."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import aiohttp

from agent_reach import AgentRuntime, Handoff, Hop, Reject, RetryLater
from agent_reach_cli import demo_model

_SUFFIXES = {".md", ".txt", ".rst", ".py"}
_MAX_FILES = 200
_MAX_CHARS = 3000  # of each file, so that all of them fit in one body


@dataclass
class Document:
    name: str
    text: str


@dataclass
class Corpus:
    folder: str
    documents: list[Document]
    unread_folders: list[str]


@dataclass
class Analysis:
    folder: str
    words_by_file: dict[str, int]
    common_words: list[tuple[str, int]]


def build(root: Path, registry: str, router: str) -> list[AgentRuntime]:
    """The gatherer reads nothing outside `root`, whoever asks."""
    gatherer, analyst, writer = (
        AgentRuntime(name, tags=["demo"], registry=registry, router=router, token="")
        for name in ("gatherer", "analyst", "writer")
    )

    @gatherer.skill(avg_duration_sec=5)
    def gather(hop: Hop, folder: str = ".", deep: bool = False) -> Handoff[Corpus]:
        """Read the text files of a folder."""
        top = (root / folder).resolve()
        if not top.is_relative_to(root) or not top.is_dir():
            raise Reject(f"{folder} is not a folder inside the demo's own")
        documents = [
            Document(_name(path.relative_to(top)), _beginning(path))
            for path in islice(_text_files(top, deep), _MAX_FILES)
        ]
        unread = [] if deep else [_name(path.relative_to(top)) for path in _folders(top)]
        hop.log(f"read {len(documents)} files")
        done = "read the folders below too" if deep else "read the top folder"
        return Handoff(
            Corpus(folder, documents, unread), tags=["analyse"], already_done=[done], blockers=[]
        )

    @analyst.skill(avg_duration_sec=5)
    def analyse(payload: Corpus, hop: Hop) -> Handoff[Analysis]:
        """Count the words of some documents."""
        if payload.unread_folders:
            blocker = f"{len(payload.unread_folders)} folders have not been read"
            again = {"folder": payload.folder, "deep": True}
            return Handoff(tags=["gather"], payload=again, blockers=[blocker])
        words = {
            each.name: re.findall(r"[^\W\d_]+", each.text.lower()) for each in payload.documents
        }
        counts = Counter(word for found in words.values() for word in found if 5 < len(word) < 40)
        sizes = {name: len(found) for name, found in words.items()}
        hop.progress({"files": len(sizes), "words": sum(sizes.values())})
        analysis = Analysis(payload.folder, sizes, counts.most_common(5))
        return Handoff(analysis, tags=["report"], already_done=["counted the words"])

    @writer.skill(avg_duration_sec=5)
    async def report(payload: Analysis, hop: Hop) -> str:
        """Write findings up in Markdown."""
        sizes = payload.words_by_file
        rows = [f"| {word} | {count} |" for word, count in payload.common_words]
        facts = f"{len(sizes)} files, with {sum(sizes.values()):,} words in their opening pages."
        title = await complete(hop, f"Make a title of this: {hop.context['goal'] or 'Report'}")
        summary = await complete(hop, f"Sum this up: {facts}")
        lines = [
            f"# {title}",
            "",
            summary,
            "",
            *(["| Common word | Times |", "|---|---|", *rows] if rows else ["No words to rank."]),
            "",
            f"Steps: {'; '.join(hop.context['collected']['already_done'])}.",
        ]
        return "\n".join(lines)

    return [gatherer, analyst, writer]


async def complete(hop: Hop, prompt: str) -> str:
    """With the `openai` package, the client would be `AsyncOpenAI(**hop.model(…))`."""
    gateway = hop.model(demo_model.TARGET_ID)
    url, key = f"{gateway['base_url']}/chat/completions", f"Bearer {gateway['api_key']}"
    body = {"model": demo_model.MODEL, "messages": [{"role": "user", "content": prompt}]}
    async with aiohttp.request("POST", url, json=body, headers={"Authorization": key}) as reply:
        if reply.status == 429:
            raise RetryLater(0.1, "the model is busy")
        reply.raise_for_status()
        return str((await reply.json())["choices"][0]["message"]["content"])


def _entries(folder: Path) -> list[Path]:
    """What can be read, without links and hidden files."""
    if not os.access(folder, os.R_OK | os.X_OK):
        return []
    return sorted(
        path
        for path in folder.iterdir()
        if os.access(path, os.R_OK)
        and not path.is_symlink()
        and not path.name.startswith((".", "__pycache__"))
    )


def _folders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def _text_files(folder: Path, deep: bool) -> Iterator[Path]:
    yield from (
        path for path in _entries(folder) if path.suffix.lower() in _SUFFIXES and path.is_file()
    )
    for below in _folders(folder) if deep else ():
        yield from _text_files(below, deep)


def _name(path: Path) -> str:
    return path.as_posix().encode(errors="replace").decode()


def _beginning(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(_MAX_CHARS)
