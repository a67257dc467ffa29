"""Runs each scenario of shared_device_scenarios.py on an emulated device of its own."""

import os
import re
import sys
from pathlib import Path

import pytest
from programs import BUILD, run

SCRIPT = Path(__file__).with_name("shared_device_scenarios.py")


@pytest.mark.parametrize("name", re.findall(r"(?m)^def check_(\w+)", SCRIPT.read_text()))
def test_scenario(name):
    if "another_user" in name and os.geteuid() != 0:
        pytest.skip("Changing the user needs root.")
    flags = ["--emulate", "12GiB", "--gpus", "2", "--without-millpond"]
    command = [BUILD / "bin/millpond", "run", *flags, "--", sys.executable, SCRIPT, name]
    output = run(*command, PYTHONPATH=str(BUILD / "lib/millpond/python"))
    assert "Millpond emulator:" not in output
