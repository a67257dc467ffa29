"""Paths of the source and build trees, and a subprocess helper for tests."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("MILLPOND_BUILD", ROOT / "build"))


def run(*command, status=0, **environment):
    result = subprocess.run(
        list(map(str, command)),
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def find_cuda_headers():
    cache = (BUILD / "CMakeCache.txt").read_text()
    return re.search(r"^MILLPOND_CUDA_INCLUDE_DIR:\w+=(.*)$", cache, re.MULTILINE)[1]
