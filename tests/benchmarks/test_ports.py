"""The tests' own footing: processes that run side by side never share a port."""

import subprocess
import sys

from benchmarks.ports import free_port
from benchmarks.processes import ROOT

TAKE = "from benchmarks.ports import free_port; print(*(free_port() for _ in range(2000)))"


def test_a_port_that_nothing_listens_on_yet_is_not_given_out_again():
    ours = [free_port() for _ in range(2000)]
    other = subprocess.run([sys.executable, "-c", TAKE], cwd=ROOT, capture_output=True, check=True)
    theirs = list(map(int, other.stdout.split()))

    assert len({*ours, *theirs}) == 4000
