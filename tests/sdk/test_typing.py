"""A user's program, under the strict mode of both type checkers."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.processes import ROOT

pytestmark = pytest.mark.long

PYRIGHT = {
    "typeCheckingMode": "strict",
    "extraPaths": [str(ROOT / "sdk")],
    "enableExperimentalFeatures": False,
    "enableTypeIgnoreComments": True,
    "reportUnnecessaryTypeIgnoreComment": "error",
}


@pytest.mark.parametrize(
    "checker",
    [
        ["mypy", "--strict", "--follow-imports=silent"],
        ["basedpyright", "--pythonpath", sys.executable],  # pyright, with its Node in a wheel
    ],
    ids=lambda checker: checker[0],
)
def test_a_users_program_has_the_hinted_types(checker, tmp_path):
    shutil.copy(Path(__file__).with_name("typed_program.py"), tmp_path / "program.py")
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(PYRIGHT))

    done = subprocess.run(
        [sys.executable, "-m", *checker, "program.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(ROOT / "sdk")},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout + done.stderr
