"""Runs real frameworks, each in its own process under `millpond run`.

`./dev test-frameworks` runs them on the emulator, and the GPU check on a GPU.
"""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import stub_libraries

BUILD = Path(os.environ.get("MILLPOND_BUILD", Path(__file__).parents[2] / "build"))
IS_EMULATED = "MILLPOND_TEST_ON_GPU" not in os.environ


def count_gpus():
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    driver.cuInit(0)
    driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


@pytest.fixture
def run_script(tmp_path):
    """Runs a script where `package` is installed, and returns the clients' peaks and its output."""

    def run_script(script, package, environment="new", flags=(), gpus=1, launcher=(), **variables):
        python = BUILD / f"frameworks-{environment}/bin/python" if IS_EMULATED else sys.executable
        find_script = f"import importlib.util as u; print(u.find_spec({package!r}).origin)"
        find_result = subprocess.run(
            [python, "-c", find_script], capture_output=True, text=True, check=False
        )
        if find_result.returncode != 0 and not IS_EMULATED:
            pytest.skip(f"{package} is not installed.")
        if package == "onnxruntime" and not IS_EMULATED:
            providers = pytest.importorskip(package).get_available_providers()
            if "CUDAExecutionProvider" not in providers:
                pytest.skip("This onnxruntime has no CUDA provider: install onnxruntime-gpu.")
        if gpus > 1 and not IS_EMULATED and count_gpus() < gpus:
            pytest.skip(f"Requires {gpus} GPUs.")
        command = [BUILD / "bin/millpond", "run", "--summary", *flags]
        if IS_EMULATED:
            variables["PATH"] = f"{python.parent}:{os.environ['PATH']}"
            command += ["--emulate", "16GiB", "--gpus", str(gpus), "--deadlock-timeout", "120"]
        # PyTorch's wheels use CUDA 13, whose libraries the emulator provides.
        if IS_EMULATED and environment != "torch":
            directory = stub_libraries.build_for_package(
                Path(find_result.stdout.strip()).parent, BUILD, tmp_path
            )
            variables["LD_LIBRARY_PATH"] = str(directory)
        (tmp_path / "script.py").write_text(f"EXECUTES_KERNELS = {not IS_EMULATED}\n{script}")
        result = subprocess.run(
            [*command, "--", python, *launcher, tmp_path / "script.py"],
            cwd=tmp_path,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=900 if IS_EMULATED else 400,
            check=False,
        )
        output = result.stdout + result.stderr
        assert result.returncode == 0, output
        assert "Millpond emulator:" not in output
        peaks = re.findall(r"^  (\S+): \d+ allocations, peak (\S+) ([MG])iB", output, re.MULTILINE)
        return {
            name: float(size) * (1024 if unit == "G" else 1) for name, size, unit in peaks
        }, output

    return run_script
