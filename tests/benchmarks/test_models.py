"""The benchmark checks each reply, and that each hop was metered. Here it runs at a tiny size."""

import subprocess
import sys

from benchmarks.processes import ROOT

TINY = "--streams 3 --tokens 10 --calls 2 --callers 2 --rounds 1 --seconds 0.01"


def test_the_benchmark_of_model_calls_prints_every_table():
    command = [sys.executable, "-m", "benchmarks.models", *TINY.split()]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert ran.returncode == 0, ran.stderr
    assert "\n| 3 | 10 |" in ran.stdout
    assert ran.stdout.count("\n| Agent-Reach, with a budget |") == 5
