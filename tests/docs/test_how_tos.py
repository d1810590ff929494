"""Each how-to's script, run as docs/README.md tells a reader to run it."""

import contextlib
import re
import socket
import sys

import pytest
import yaml

from agent_reach.testing import Cluster
from benchmarks.ports import free_port
from benchmarks.processes import ROOT, wait_until
from tests.docs.running import ON_PATH, in_background, output_of
from tests.docs.test_pages import PAGES, blocks

HOW_TOS = [page for page in PAGES if page.startswith("docs/how-to/")]
STAND_INS = "127.0.0.1:9000"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def stand_ins(folder):
    port = free_port()
    program = [sys.executable, ROOT / "examples/tutorial/stand_ins.py"]
    with in_background(program, folder, {"PORT": str(port)}):
        wait_until(lambda: is_listening(port), timeout=60)
        yield f"127.0.0.1:{port}"


@pytest.mark.parametrize("page", [page for page in HOW_TOS if blocks(page, "python")])
def test_a_how_to_prints_what_it_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("PATH", ON_PATH["PATH"])
    settings = "".join(each for each in blocks(page, "yaml") if each.startswith("# server.yaml"))
    secrets = {name: f"value-of-{name}" for name in re.findall(r"\$\{(\w+)\}", settings)}
    settings = re.sub(r"\$\{(\w+)\}", lambda found: secrets[found[1]], settings)
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page, "python")), encoding="utf-8")

    with contextlib.ExitStack() as running:
        if STAND_INS in settings:
            settings = settings.replace(STAND_INS, running.enter_context(stand_ins(tmp_path)))
        cluster = running.enter_context(Cluster(yaml.safe_load(settings)))
        shown = output_of([sys.executable, script], cluster.env | secrets, tmp_path)

    assert shown == "".join(blocks(page, "text"))


def test_the_tutorial_the_concepts_and_the_how_tos_are_under_15_000_words():
    pages = ["docs/tutorial.md", "docs/concepts.md", *HOW_TOS]

    assert sum(len(PAGES[page].split()) for page in pages) < 15_000


@pytest.mark.parametrize("page", HOW_TOS)
def test_a_how_to_has_an_example_and_leads_on_to_the_reference(page):
    assert "```" in PAGES[page]
    assert "](../reference/" in PAGES[page].rpartition("\nReference: ")[2]


def test_the_index_lists_every_page():
    linked = set(re.findall(r"\]\(([\w/-]+\.md)", PAGES["docs/README.md"]))
    pages = {page.removeprefix("docs/") for page in PAGES if page.startswith("docs/")}

    assert pages - linked == {"README.md"}
