"""Models and policies in server.yaml."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("intent: {matcher: embedding, model: mine}", "{folder}/mine: the folder gave no"),
        ("intent: {matcher: embedding, model: ./absent}", "{folder}/absent is not a folder"),
        ("policies: {mine: 'absent:f'}", "No module named 'absent'"),
    ],
)
def test_a_start_that_fails_names_the_cause_and_leaves_nothing_open(tmp_path, setting, words):
    (tmp_path / "mine").mkdir()
    listen = "listen: '127.0.0.1:0'"
    path = tmp_path / "server.yaml"
    path.write_text(f"registry: {{{listen}}}\nrouter: {{{listen}, {setting}}}")
    command = [sys.executable, "-m", "agent_reach.server", "--config", path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert words.format(folder=tmp_path) in done.stderr
    assert "Unclosed" not in done.stderr
