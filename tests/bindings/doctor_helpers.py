"""Helpers shared by the tests of millpond doctor."""

import json
import subprocess
from pathlib import Path

from programs import BUILD

MILLPOND = BUILD / "bin/millpond"
LOGS = Path(__file__).parent / "logs"


def run_doctor(*arguments, log=b"", status=1):
    result = subprocess.run(
        [MILLPOND, "doctor", *arguments],
        input=log.encode() if isinstance(log, str) else log,
        capture_output=True,
        check=False,
    )
    output = (result.stdout + result.stderr).decode()
    assert result.returncode == status, output
    return output


def diagnose_log(log, status=1):
    return json.loads(run_doctor("-", "--json", log=log, status=status))


def get_cause_ids(report):
    return [finding["id"] for finding in report["findings"]]


def read_log(name):
    return (LOGS / f"{name}.log").read_text()


def make_emulator_command(*flags):
    return [MILLPOND, "run", "--emulate", "8GiB", "--without-millpond", *flags, "--"]


def build_library(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source.encode(), check=True
    )
    return path
