#!/usr/bin/env python3
"""Replays traces through Millpond on the emulator, and prints each metric with its target."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

Result = dict[str, Any]
MIB = 1 << 20


@dataclass
class TraceResults:
    path: Path
    unconstrained: Result
    constrained: Result
    fit: Result
    expandable: Result

    @property
    def peak_live_bytes(self) -> int:
        return int(self.unconstrained["peak_live_bytes"])

    @property
    def held_ratio(self) -> float:
        return int(self.unconstrained["peak_held_bytes"]) / self.peak_live_bytes

    @property
    def fit_ratio(self) -> float:
        return int(self.fit["min_capacity_bytes"]) / self.peak_live_bytes


def run_millpond(program: Path, *arguments: object) -> Result:
    command = [str(program), *map(str, arguments), "--json"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{process.stdout}{process.stderr}")
    result: Result = json.loads(process.stdout)
    return result


def measure_trace(program: Path, path: Path) -> TraceResults:
    unconstrained = run_millpond(program, "replay", path)
    constrained = run_millpond(
        program, "replay", path, "--capacity", unconstrained["peak_live_bytes"] * 11 // 10
    )
    expandable = run_millpond(program, "replay", path, "--allocator", "torch-expandable")
    return TraceResults(
        path, unconstrained, constrained, run_millpond(program, "fit", path), expandable
    )


def print_traces(traces: Sequence[TraceResults]) -> None:
    print("| Trace | Held | Minimum capacity | Calls, unconstrained | Calls at 1.10 | Waits |")
    print("|---|--:|--:|--:|--:|--:|")
    for trace in traces:
        cells = [trace.path.stem, f"{trace.held_ratio:.4f}", f"{trace.fit_ratio:.4f}"]
        for result in (trace.unconstrained, trace.constrained):
            cells.append(f"{result['memory_calls']} / {result['memory_calls_second_half']}")
        cells.append(str(trace.unconstrained["stream_waits"]))
        print(f"| {' | '.join(cells)} |")


def list_targets(traces: Sequence[TraceResults]) -> list[tuple[str, float, float, str]]:
    """Returns (name, value, maximum allowed value, remark) for each target."""

    def count_failing_traces(
        name: str, is_failing: Callable[[TraceResults], bool]
    ) -> tuple[str, float, float, str]:
        failing_names = [trace.path.stem for trace in traces if is_failing(trace)]
        return f"Traces {name}", len(failing_names), 0, ", ".join(failing_names)

    def sum_constrained(key: str, max_stream_count: int = sys.maxsize) -> int:
        return sum(
            trace.constrained[key]
            for trace in traces
            if trace.constrained["streams"] <= max_stream_count
        )

    return [
        ("Held / peak live, geomean", geometric_mean(t.held_ratio for t in traces), 1.015, ""),
        count_failing_traces(
            "held above 1.03 plus 64 MiB",
            lambda t: t.held_ratio > 1.03 + 64 * MIB / t.peak_live_bytes,
        ),
        ("Minimum capacity, geomean", geometric_mean(t.fit_ratio for t in traces), 1.005, ""),
        count_failing_traces(
            "needing above 1.01 plus 32 MiB",
            lambda t: t.fit_ratio > 1.01 + 32 * MIB / t.peak_live_bytes,
        ),
        ("Second-half calls at 1.10", sum_constrained("memory_calls_second_half"), 9627, ""),
        ("The same, without 8 streams", sum_constrained("memory_calls_second_half", 7), 2712, ""),
        ("All calls at 1.10", sum_constrained("memory_calls"), 66043, ""),
        ("The same, without 8 streams", sum_constrained("memory_calls", 7), 34415, ""),
        ("Host waits at 1.10", sum_constrained("host_syncs"), 0, ""),
        count_failing_traces(
            "with 30 more second-half calls than expandable segments",
            lambda t: (
                t.unconstrained["memory_calls_second_half"]
                > t.expandable["memory_calls_second_half"] + 30
            ),
        ),
        (
            "Maximum waits between streams",
            max(t.unconstrained["stream_waits"] for t in traces),
            138,
            "",
        ),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--program", type=Path, default=Path("build/bin/millpond"))
    arguments = parser.parse_args()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        traces = list(
            pool.map(lambda path: measure_trace(arguments.program, path), arguments.traces)
        )

    print_traces(traces)
    print("\n| Metric | Value | Target | |\n|---|--:|--:|---|")
    targets = list_targets(traces)
    for name, value, max_value, remark in targets:
        status = "met" if value <= max_value else "MISSED"
        print(f"| {name} | {value:.5g} | {max_value} | {status}{remark and ': '}{remark} |")
    return int(any(value > max_value for _, value, max_value, _ in targets))


if __name__ == "__main__":
    sys.exit(main())
