"""PyTorch 2.4, the oldest supported release, and 2.13, also in restricted environments."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import stub_libraries
from conftest import BUILD, IS_EMULATED

pytestmark = pytest.mark.skipif(not IS_EMULATED, reason="Requires ./dev test-frameworks.")

MILLPOND = BUILD / "bin/millpond"
TRAINING_SCRIPT = Path(__file__).parent / "stacks/plain_training.py"
NO_COMPILER = {"PATH": "/nonexistent"}
READ_ONLY_HOME = {"HOME": "/proc"}  # Even root cannot write there.


def get_python(release):
    return BUILD / f"torch-{release}/bin/python"


def run_command(*command, **variables):
    ignored = ("CXX", "MILLPOND_CACHE", "XDG_CACHE_HOME")
    environment = {name: value for name, value in os.environ.items() if name not in ignored}
    result = subprocess.run(
        command, env=environment | variables, capture_output=True, text=True, timeout=900
    )
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    assert "Millpond emulator:" not in output
    return output


@pytest.fixture(scope="module")
def cuda12_libraries(tmp_path_factory):
    (package,) = BUILD.glob("torch-2.4/lib/*/site-packages/torch")
    directory = stub_libraries.build_for_package(package, BUILD, tmp_path_factory.mktemp("cuda12"))
    return " ".join(map(str, directory.glob("lib*")))


@pytest.fixture
def train(cuda12_libraries):
    def run_training(release, expected_backend, **variables):
        command = [get_python(release), TRAINING_SCRIPT]
        if release == "2.4":  # Only LD_PRELOAD overrides the RPATH of PyTorch's libraries.
            preload = f'LD_PRELOAD="$LD_PRELOAD {cuda12_libraries}" exec "$@"'
            command = ["/bin/sh", "-c", preload, "sh", *command]
        output = run_command(
            MILLPOND, "run", "--summary", "--emulate", "16GiB", "--", *command, **variables
        )
        assert re.search(rf"torch {release}\.\S+, backend {expected_backend}\n", output), output
        torch_peak = float(re.search(r"PyTorch's peak: (\S+) MiB", output)[1])
        summary_peak = float(re.search(r"torch: \d+ allocations, peak (\S+) MiB", output)[1])
        assert summary_peak == pytest.approx(torch_peak, rel=0.001)
        return output

    return run_training


@pytest.mark.parametrize("release", ["2.4", "2.13"])
@pytest.mark.parametrize(
    "variables",
    [
        NO_COMPILER,
        READ_ONLY_HOME,
        NO_COMPILER | READ_ONLY_HOME | {"PYTORCH_CUDA_ALLOC_CONF": "backend:native"},
        NO_COMPILER | {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:128,backend:cudaMallocAsync"},
        NO_COMPILER | {"PYTORCH_ALLOC_CONF": "backend:native,expandable_segments:True"},
    ],
    ids=["no compiler", "read-only home", "native", "async", "expandable"],
)
def test_interposer_serves_training(release, variables, train, tmp_path):
    output = train(release, "cudaMallocAsync", **{"HOME": str(tmp_path)} | variables)
    assert output.count("serving torch through cudaMallocAsync") == 1


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_layer_serves_training(backend, train):
    cache = str(BUILD / "torch-layers")
    train("2.13", "millpond", MILLPOND_CACHE=cache, PYTORCH_CUDA_ALLOC_CONF=f"backend:{backend}")


def test_layer_passes_its_tests(tmp_path):
    run_command(
        *(MILLPOND, "run", "--emulate", "16GiB", "--gpus", "2", "--", get_python("2.13")),
        *("-m", "pytest", "-q", Path(__file__).parents[1] / "pytorch", "--basetemp", tmp_path),
        MILLPOND_CACHE=str(BUILD / "torch-layers"),
    )


@pytest.fixture(scope="module")
def installed_command(tmp_path_factory):
    """An installation has no prebuilt module for PyTorch's allocator."""
    prefix = tmp_path_factory.mktemp("prefix")
    run_command("cmake", "--install", BUILD, "--prefix", prefix)
    return prefix / "bin/millpond"


def run_bench(command, release):
    output = run_command(
        *(
            command,
            "bench",
            "--json",
            Path(__file__).parents[2] / "bench/traces/conv-server-8streams.csv",
        ),
        MILLPOND_PYTHON=str(get_python(release)),
        MILLPOND_CACHE=str(BUILD / "torch-layers"),
    )
    return json.loads(output.splitlines()[0])


def test_bench_compiles_torch_baseline(installed_command):
    results = {each["allocator"]: each for each in run_bench(installed_command, "2.13")["results"]}
    peaks = [results[name]["peak_held_bytes"] for name in ("torch", "torch-expandable", "millpond")]
    assert peaks[0] > peaks[1] > peaks[2]


def test_bench_reports_unemulated_runtime(installed_command):
    reasons = run_bench(installed_command, "2.4")["unavailable_reasons"]
    assert "libcudart.so.12, which is not emulated" in reasons["torch"]


def test_baseline_runs_with_old_abi(installed_command, cuda12_libraries, tmp_path):
    prefix = shutil.copytree(installed_command.parents[1], tmp_path / "prefix", symlinks=True)
    (emulator,) = prefix.glob("lib*/millpond/emulator")
    for library in cuda12_libraries.split():
        shutil.copy(library, emulator)
    trace = Path(__file__).parents[2] / "bench/traces/resnet50-prefetch.csv"
    output = run_command(
        *(prefix / "bin/millpond", "replay", trace, "--allocator", "torch"),
        LD_PRELOAD=f"{emulator}/libcuda.so.1 {emulator}/libcudart.so.12",
        MILLPOND_PYTHON=str(get_python("2.4")),
        MILLPOND_CACHE=str(tmp_path),
    )
    assert "completed" in output
