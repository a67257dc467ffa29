"""These tests run under `millpond run` with PyTorch installed, on the emulator or on a GPU."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

IS_EMULATED = "MILLPOND_EMULATED_CARD" in os.environ
IS_DEVICE_IDLE = IS_EMULATED or "MILLPOND_TEST_DEVICE_IS_IDLE" in os.environ


def pytest_configure(config):
    for marker in (
        "two_gpus: skipped with one",
        "emulated: skipped on a GPU",
        "idle_device: reads or fills free memory, so it must run alone",
    ):
        config.addinivalue_line("markers", marker)


def pytest_runtest_setup(item):
    if item.get_closest_marker("two_gpus") and torch.cuda.device_count() < 2:
        pytest.skip("Requires two GPUs.")
    if item.get_closest_marker("emulated") and not IS_EMULATED:
        pytest.skip("Requires the emulator.")
    if item.get_closest_marker("idle_device") and not IS_DEVICE_IDLE:
        pytest.skip("Requires an otherwise idle device: set MILLPOND_TEST_DEVICE_IS_IDLE.")


@pytest.fixture(autouse=True)
def _reset_allocator_state(capfd):
    yield
    torch.cuda.memory._record_memory_history(None)
    torch.cuda.set_per_process_memory_fraction(1.0)
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    assert "Millpond emulator:" not in capfd.readouterr().err


@pytest.fixture
def executes_kernels():
    return not IS_EMULATED


@pytest.fixture
def run_python(tmp_path):
    """Runs a script in a new process: under `millpond run` if `flags` is not None."""
    from millpond._layout import PACKAGE, PROGRAM

    def run(script, *, flags=None, module=(), status=0, **variables):
        file = Path(script) if isinstance(script, Path) else tmp_path / "script.py"
        if file != script:
            file.write_text(script)
        command = [sys.executable, *module, str(file)]
        if flags is not None:
            command = [str(PROGRAM), "run", *map(str, flags), "--", *command]
        environment = os.environ | {"PYTHONPATH": str(PACKAGE.parent)} | variables
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=300, check=False
        )
        output = done.stdout + done.stderr
        assert status is None or done.returncode == status, output
        assert status != 0 or "Millpond emulator:" not in output
        return output

    return run
