"""Runs the same PyTorch jobs under its own allocator, expandable segments and Millpond."""

import argparse
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

JOBS = ("changing", "streams", "decode", "largest_batch", "calls")
ALLOCATOR_CONFIGS = {"native": "", "expandable": "expandable_segments:True", "millpond": ""}
TIMING_TOLERANCE = 1.02
Metrics = dict[str, Any]


def run_job(program: Path, emulate: str | None, job: str, allocator: str) -> Metrics:
    command = [str(program), "run", *(["--emulate", emulate] if emulate else [])]
    command += [] if allocator == "millpond" else ["--without-millpond"]
    command += ["--", sys.executable, str(Path(__file__).with_name("jobs.py")), job]
    environment = {
        "PYTORCH_CUDA_ALLOC_CONF": ALLOCATOR_CONFIGS[allocator],
        "PYTHONPATH": str(next(program.parents[1].glob("lib*/millpond/python"))),
    }
    process = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    if process.returncode != 0 or "Millpond emulator:" in process.stderr:
        sys.exit(f"{job} failed under {allocator}:\n{process.stderr[-4000:]}")
    metrics: Metrics = json.loads(process.stdout.splitlines()[-1])
    if "peak_held_bytes" in metrics:
        metrics["wasted_bytes"] = metrics["peak_held_bytes"] - metrics["peak_live_bytes"]
    return metrics


def check_targets(results: dict[str, Metrics], is_real: bool) -> dict[str, bool]:
    """Returns whether each applicable target is met, by metric name."""
    millpond, native = results["millpond"], results["native"]
    baselines = [native, results["expandable"]]
    targets = {}
    for name, value in millpond.items():
        if name == "wasted_bytes":
            min_wasted_bytes = min(baseline[name] for baseline in baselines)
            targets[name] = value <= max(min_wasted_bytes / 2, millpond["peak_live_bytes"] / 100)
        elif name == "largest_batch":
            targets[name] = value >= max(baseline[name] for baseline in baselines)
        elif name == "cpp_call_ns":
            targets[name] = value <= native[name] / 2
        elif name.startswith("empty") or (is_real and name == "step_ms"):
            targets[name] = (
                value <= min(baseline[name] for baseline in baselines) * TIMING_TOLERANCE
            )
        elif is_real and name == "losses":
            pairs = zip(value, native[name], strict=True)
            targets[name] = all(math.isclose(*pair, rel_tol=1e-3) for pair in pairs)
    return targets


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="the millpond command")
    parser.add_argument("jobs", nargs="*", default=JOBS, help=", ".join(JOBS))
    parser.add_argument("--emulate", metavar="SIZE")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    report = {}
    for job in arguments.jobs:
        results = {
            name: run_job(arguments.program.resolve(), arguments.emulate, job, name)
            for name in ALLOCATOR_CONFIGS
        }
        targets = check_targets(results, is_real=not arguments.emulate)
        report[job] = {**results, "targets": targets}
        for name in () if arguments.json else results["millpond"]:
            if name == "losses":
                continue
            scale, label = (2**20, name.replace("bytes", "MiB")) if "bytes" in name else (1, name)
            cells = "".join(
                f"{allocator:>12} {row[name] / scale:<9.1f}" for allocator, row in results.items()
            )
            status = {True: "met", False: "MISSED", None: ""}[targets.get(name)]
            print(f"{job:14}{label:15}{cells}{status}", flush=True)
    if arguments.json:
        print(json.dumps(report))
    return int(not all(all(job["targets"].values()) for job in report.values()))


if __name__ == "__main__":
    sys.exit(main())
