#!/usr/bin/env python3
"""Runs everything that needs a GPU, from the directory that ./dev gpu-bundle creates.

Each part takes under 9 minutes, prints its failures and writes PART.json to the --out directory.
Some tests read or fill the device's free memory, so concurrent checks run one part at a time, and
nothing else may use the device.
"""

import argparse
import contextlib
import ctypes
import fcntl
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

BUNDLE_DIRECTORY = Path(__file__).resolve().parent
PART_TIMEOUT_SECONDS = 520
DEVICE_TEST_FILTER = "AnyDevice*"
STACK_TESTS = "tests/frameworks/test_stacks.py"
# The memory of a library's handle varies by device and by version.
HANDLE_SIZE_TOLERANCE_MIB = 16
HANDLE_SIZE_TOLERANCE_FACTOR = 4
Report = dict[str, Any]


@contextlib.contextmanager
def lock_device() -> Iterator[None]:
    """Holds a per-user file lock, so that concurrent checks run one part at a time."""
    path = Path(tempfile.gettempdir()) / f"millpond-gpu-check-{os.getuid()}.lock"
    with path.open("a") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another check to unlock {path}.", flush=True)
            fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield


class Part:
    def __init__(self, emulated: bool) -> None:
        self.emulated = emulated
        self.failures: list[str] = []
        self.deadline = time.monotonic() + PART_TIMEOUT_SECONDS

    def run(self, *arguments: object, on_emulator: bool = False, **environment: str) -> str:
        """Returns the command's stdout. Appends to `failures` instead of raising."""
        path = [str(BUNDLE_DIRECTORY / "lib"), os.environ.get("LD_LIBRARY_PATH", "")]
        # PyTorch's wheels provide the runtime, cuBLAS and cuDNN.
        path += map(str, sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib")))
        if self.emulated or on_emulator:
            path.insert(0, str(BUNDLE_DIRECTORY / "lib/millpond/emulator"))
        environment |= {
            "LD_LIBRARY_PATH": ":".join(filter(None, path)),
            "MILLPOND_TEST_ON_GPU": "1",
            "MILLPOND_TEST_DEVICE_IS_IDLE": "1",
        }
        command = list(map(str, arguments))
        try:
            result = subprocess.run(
                command,
                cwd=BUNDLE_DIRECTORY,
                env=os.environ | environment,
                capture_output=True,
                text=True,
                check=False,
                timeout=max(self.deadline - time.monotonic(), 0.1),
            )
        except subprocess.TimeoutExpired:
            self.failures.append(f"{' '.join(command)} exceeded the part's timeout")
            return ""
        if result.returncode != 0:
            output = (result.stdout + result.stderr)[-6000:]
            self.failures.append(f"{' '.join(command)} exited with {result.returncode}:\n{output}")
        return result.stdout.strip()

    def run_json(self, *arguments: object, **environment: str) -> Report:
        report: Report = json.loads(self.run(*arguments, on_emulator=False, **environment) or "{}")
        return report

    def run_gtest(self, *command: object, test_filter: str) -> list[str]:
        """Returns the output lines. GoogleTest itself exits with 0 if no test matches."""
        output = self.run(*command, f"--gtest_filter={test_filter}", "--gtest_brief=1")
        if re.search(r"^\[=+\] 0 tests from", output, re.MULTILINE):
            self.failures.append(f"--gtest_filter={test_filter} selects no test in {command[-1]}")
        return output.splitlines()


def run_device_tests(part: Part) -> Report:
    """Runs the AnyDevice test suites, with kernels that verify every block."""
    return {"summary": part.run_gtest("bin/millpond_tests", test_filter=DEVICE_TEST_FILTER)[-2:]}


def compare_probe_results(probe_name: str, driver_result: str, emulator_result: str) -> bool:
    """Returns whether the results are equal or, for a handle size, within tolerance."""
    if probe_name.endswith("-handle-mib") and driver_result.isdigit() and emulator_result.isdigit():
        smaller, larger = sorted(map(int, (driver_result, emulator_result)))
        return larger <= max(
            smaller + HANDLE_SIZE_TOLERANCE_MIB, smaller * HANDLE_SIZE_TOLERANCE_FACTOR
        )
    return driver_result == emulator_result


def run_probes(part: Part) -> Report:
    """Runs each probe on the driver and the emulator. A difference is an emulator bug."""
    report: Report = {"same": {}, "different": {}}
    for probe_name in part.run("bin/millpond_probe").split():
        driver_result = part.run("bin/millpond_probe", probe_name)
        emulator_result = part.run("bin/millpond_probe", probe_name, on_emulator=True)
        if compare_probe_results(probe_name, driver_result, emulator_result):
            report["same"][probe_name] = driver_result
        else:
            report["different"][probe_name] = {"driver": driver_result, "emulator": emulator_result}
            part.failures.append(
                f"{probe_name}: driver {driver_result!r}, emulator {emulator_result!r}"
            )
    return report


def measure_costs(part: Part) -> Report:
    """Times driver calls in microseconds and Millpond's calls in nanoseconds."""
    micro = part.run_json(
        "bin/millpond_micro", "--benchmark_format=json", "--benchmark_min_time=0.05"
    )
    calls = {row["name"]: round(row["real_time"], 1) for row in micro.get("benchmarks", [])}
    return {"driver": part.run_json("bin/millpond_costs"), "millpond": calls}


def measure_suspend(part: Part) -> Report:
    """Times Suspend and Resume beside a plain pin-then-copy, and their scaling."""
    arguments = (
        ["--emulated", "128MiB"] if part.emulated else ["--scaling", "1GiB", "8GiB", "32GiB"]
    )
    return part.run_json("bin/millpond_suspend", *arguments)


def replay_traces(part: Part) -> Report:
    """Replays the traces on Millpond and cudaMallocAsync, verifying block contents."""
    report: Report = {}
    for trace in sorted((BUNDLE_DIRECTORY / "traces").glob("*.csv")):
        replay = ["bin/millpond", "replay", trace, "--device", "cuda", "--json"]
        results = report[trace.stem] = {"millpond": part.run_json(*replay, "--time")}
        limit = results["millpond"].get("peak_live_bytes", 0) * 103 // 100
        results["millpond at 1.03"] = part.run_json(*replay, "--options", f"limit={limit}")
        results["millpond, raw streams"] = part.run_json(*replay, "--time", "--raw-streams")
        if not part.emulated:
            results["cuda-async"] = part.run_json(*replay, "--time", "--allocator", "cuda-async")
    return report


def run_conv_workloads(part: Part) -> Report:
    """Runs train_cnn, whose loss must decrease, and the conv benchmark on real cuDNN."""
    report: Report = {}
    if (BUNDLE_DIRECTORY / "bin/train_cnn").exists():
        losses = [float(loss) for loss in re.findall(r"loss (\S+)", part.run("bin/train_cnn"))]
        report["losses"] = losses
        if not part.emulated and not (losses and losses[-1] < losses[0] / 10):
            part.failures.append(f"train_cnn's loss did not decrease by a factor of 10: {losses}")
    arguments = ["bin/millpond", "bench", "conv", "--device", "cuda", "--json"]
    report["workloads"] = part.run_json(*arguments, "--no-largest-batch")
    single_workload = ["--network", "unet", "--workload", "fixed", "--allocator", "millpond"]
    report["largest batch"] = part.run_json(*arguments, *single_workload)
    return report


def run_pytorch_tests(part: Part) -> Report:
    """Runs the PyTorch allocator's tests, verifying tensor values."""
    if part.emulated:
        return {"skipped": "./dev test runs the same tests on the emulator"}
    output = part.run(
        "bin/millpond", "run", "--", sys.executable, "-m", "pytest", "-q", "tests/pytorch"
    )
    return {"summary": output.splitlines()[-1:]}


def compare_training(part: Part) -> Report:
    """Compares losses, peak memory and step time of PyTorch jobs on three allocators."""
    emulator_arguments = ["streams", "--emulate", "80GiB"] if part.emulated else []
    return part.run_json(
        sys.executable, "pytorch/compare.py", "--json", "bin/millpond", *emulator_arguments
    )


def run_preload_tests(part: Part) -> Report:
    """Tests an unmodified program under `millpond run`, including OOM and a kernel fault."""
    listing = part.run("bin/millpond_unmodified", "--gtest_list_tests")
    run = ["bin/millpond", "run", *(["--emulate", "16GiB"] if part.emulated else []), "--"]
    report: Report = {}
    for suite, names in re.findall(r"^(\w+\.)\n((?:  .*\n?)+)", listing, re.MULTILINE):
        for test in (suite + name for name in names.split() if "DISABLED" not in name):
            report[test] = part.run_gtest(*run, "bin/millpond_unmodified", test_filter=test)[-1:]
    if not report:
        part.failures.append("bin/millpond_unmodified --gtest_list_tests lists no enabled test")
    return report


def run_framework_files(part: Part, *selection: str) -> Report:
    if part.emulated:
        return {"skipped": "./dev test-frameworks runs the same tests on the emulator"}
    arguments = [sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short", *selection]
    return {
        "summary": part.run(*arguments, MILLPOND_BUILD=str(BUNDLE_DIRECTORY)).splitlines()[-12:]
    }


def run_frameworks_tests(part: Part) -> Report:
    """Tests JAX, CuPy, Numba, a static runtime and any other installed framework."""
    return run_framework_files(part, "tests/frameworks", f"--ignore={STACK_TESTS}")


def run_stack_tests(part: Part) -> Report:
    """Tests FSDP2, vLLM, DeepSpeed and the other installed packages that run on PyTorch."""
    return run_framework_files(part, STACK_TESTS)


def run_doctor(part: Part) -> Report:
    """Runs `millpond doctor --machine`, which must report no problem."""
    return part.run_json("bin/millpond", "doctor", "--machine", "--json")


PARTS: dict[str, Callable[[Part], Report]] = {
    "tests": run_device_tests,
    "answers": run_probes,
    "costs": measure_costs,
    "suspend": measure_suspend,
    "bench": replay_traces,
    "conv": run_conv_workloads,
    "pytorch": run_pytorch_tests,
    "training": compare_training,
    "preload": run_preload_tests,
    "frameworks": run_frameworks_tests,
    "stacks": run_stack_tests,
    "doctor": run_doctor,
}


def main() -> int:
    listing = "\n".join(f"  {name:11}{part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"parts:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all parts")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"))
    parser.add_argument("--emulated", action="store_true", help="run on the emulator, not a GPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(unknown)}")
    if not arguments.emulated:
        # Keeps the driver initialized, which shortens the startup of each child process.
        ctypes.CDLL("libcuda.so.1").cuInit(0)

    arguments.out.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in arguments.parts or PARTS:
        with lock_device():
            part = Part(arguments.emulated)
            report = {"emulated": part.emulated, **PARTS[name](part), "failures": part.failures}
        (arguments.out / f"{name}.json").write_text(json.dumps(report, indent=1))
        print(f"{name}: {'FAILED' if part.failures else 'passed'}", *part.failures, sep="\n")
        failed |= bool(part.failures)
    print(f"The results are in {arguments.out}.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
