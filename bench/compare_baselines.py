#!/usr/bin/env python3
"""Replays traces through Millpond and each baseline allocator on the emulator; checks targets."""

import argparse
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

Result = dict[str, Any]
TIMING_ROUNDS = 3
DRIVER_CALL_NS = 300  # Assumed cost of a query or event record. The GPU check measures it.
# Each metric uses an allocator's best result over these options. {capacity} is the device capacity
# if that is limited, otherwise twice the peak allocated bytes. By default CUB caches very little.
ALLOCATOR_OPTIONS = {
    "millpond": [""],
    "torch": [""],
    "torch-expandable": [""],
    "rmm": ["", "preallocate={capacity}"],
    "tf-bfc": ["", "preallocate={capacity}"],
    "cub": ["limit=1TiB"],
}
BASELINES = list(ALLOCATOR_OPTIONS)[1:]
# The device for each comparison of driver time, in percent of the peak allocated bytes.
CAPACITY_PERCENTS = {"free memory": 400, "1.10": 110, "1.03": 103}
PRICE_TABLES = ("h100", "a100")
EXPANDABLE = "torch-expandable"


@dataclass
class Trace:
    program: Path
    path: Path
    peak_live_bytes: int = 0
    stream_count: int = 0
    # Completed runs, by scenario and allocator.
    runs: dict[tuple[str, str], list[Result]] = field(default_factory=dict)

    def replay(self, *flags: object) -> Result:
        command = [str(self.program), "replay", str(self.path), "--json", *map(str, flags)]
        process = subprocess.run(command, capture_output=True, text=True, check=False)
        if not process.stdout:
            sys.exit(f"{' '.join(command)} failed:\n{process.stderr}")
        result: Result = json.loads(process.stdout)
        if result["violations"] and not result["ignores_streams"]:
            sys.exit(f"{' '.join(command)} had violations: {result['violation_examples']}")
        return result

    def run_scenario(
        self, scenario: str, names: Iterable[str], *flags: object, capacity: int = 0
    ) -> None:
        for name in names:
            runs = self.runs.setdefault((scenario, name), [])
            for template in ALLOCATOR_OPTIONS[name]:
                options = template.format(
                    capacity=(capacity or 2 * self.peak_live_bytes) >> 21 << 21
                )
                device_size = capacity or "4TiB"
                result = self.replay(
                    "--allocator", name, "--options", options, "--capacity", device_size, *flags
                )
                result["wasted_bytes"] = result["peak_held_bytes"] - self.peak_live_bytes
                runs += [result] if result["completed"] else []

    def run_scenarios(self) -> None:
        first = self.replay()
        self.peak_live_bytes, self.stream_count = first["peak_live_bytes"], first["streams"]
        self.run_scenario("unconstrained", ALLOCATOR_OPTIONS)
        for scenario, percent in CAPACITY_PERCENTS.items():
            for prices in PRICE_TABLES:
                self.run_scenario(
                    f"{scenario}, {prices}",
                    ("millpond", EXPANDABLE),
                    *("--prices", prices),
                    capacity=self.peak_live_bytes * percent // 100,
                )
        self.run_scenario("lagging", ("millpond", "rmm"), "--lag", 2000)
        self.run_scenario("raw", ("millpond", "rmm"), "--raw-streams")

    def get_best(self, scenario: str, name: str, key: str) -> float:
        """Returns the minimum of `key`, or infinity if no run completed."""
        values = (run[key] for run in self.runs[scenario, name] if run[key] is not None)
        return float(min(values, default=float("inf")))


class TargetTable:
    def __init__(self) -> None:
        self.all_met = True
        print("| Metric | Millpond | Best baseline | Ratio | Target | |\n|---|--:|--:|--:|--:|---|")

    def check_ratio(
        self,
        metric: str,
        get_value: Callable[[str], float],
        max_ratio: float,
        baselines: Sequence[str] = BASELINES,
    ) -> None:
        baseline = min(baselines, key=get_value)
        value, baseline_value = get_value("millpond"), get_value(baseline)
        ratio = f"{value / baseline_value:.2f}" if baseline_value else "-"
        self.add_row(
            metric,
            f"{value:,.0f} | {baseline_value:,.0f}, {baseline} | {ratio} | {max_ratio:.2f}",
            value <= max_ratio * baseline_value,
        )

    def check_no_losses(self, metric: str, traces: Sequence[Trace], key: str) -> None:
        def describe_loss(trace: Trace) -> str:
            value, *baseline_values = (
                trace.get_best("time", name, key) for name in ALLOCATOR_OPTIONS
            )
            return (
                f"{trace.path.stem} ({value:.0f}, {min(baseline_values):.0f})"
                if value >= min(baseline_values)
                else ""
            )

        losses = list(filter(None, map(describe_loss, traces)))
        self.add_row(metric, f"{len(losses)} | {'; '.join(losses)} | | 0", not losses)

    def add_row(self, metric: str, cells: str, is_met: bool) -> None:
        self.all_met &= is_met
        print(f"| {metric} | {cells} | {'met' if is_met else '**missed**'} |")


def make_sum(
    traces: Sequence[Trace], scenario: str, key: str, unit: float = 1
) -> Callable[[str], float]:
    return lambda name: sum(trace.get_best(scenario, name, key) for trace in traces) / unit


def check_targets(traces: Sequence[Trace], is_timed: bool) -> bool:
    table = TargetTable()
    single_stream_traces = [trace for trace in traces if trace.stream_count == 1]
    for label, selected_traces in (("all traces", traces), ("one stream", single_stream_traces)):
        table.check_ratio(
            f"Wasted MiB, {label}",
            make_sum(selected_traces, "unconstrained", "wasted_bytes", 2**20),
            0.25,
        )
    for device, prices in itertools.product(CAPACITY_PERCENTS, PRICE_TABLES):
        scenario = f"{device}, {prices}"
        completed_traces = [trace for trace in traces if trace.runs[scenario, EXPANDABLE]]
        for label, suffix in (("whole run", ""), ("second half", "_second_half")):
            table.check_ratio(
                f"Modelled driver ms: {scenario}, {label}, {len(completed_traces)} traces",
                make_sum(completed_traces, scenario, f"modelled_driver_ms{suffix}"),
                0.5,
                [EXPANDABLE],
            )
        if failed := [t.path.stem for t in traces if not t.runs[scenario, "millpond"]]:
            table.add_row(
                f"Traces that do not fit: {scenario}", f"{', '.join(failed)} | | | 0", False
            )
    for scenario, label in (("unconstrained", ""), ("lagging", ", work 2,000 rows late")):
        table.check_ratio(
            f"Waits between streams{label}",
            make_sum(traces, scenario, "stream_waits"),
            0.5,
            ["rmm"],
        )
    if is_timed:

        def get_mean_ns(name: str) -> float:
            return geometric_mean(trace.get_best("time", name, "ns_per_op") for trace in traces)

        table.check_ratio("Warm call, ns, geomean", get_mean_ns, 0.25)
        table.check_ratio(
            "Warm call, ns, versus PyTorch", get_mean_ns, 1 / 6, ["torch", "torch-expandable"]
        )
        table.check_no_losses("Traces where a baseline's call is faster", traces, "ns_per_op")
        table.check_no_losses(
            "Traces where a baseline's 99.9th percentile is lower", traces, "ns_p999"
        )
    return table.all_met


def print_raw_stream_table(traces: Sequence[Trace]) -> None:
    rows = sum(trace.runs["raw", "millpond"][0]["rows"] for trace in traces)
    print("\n| On raw streams | Queries per row | Records per row | Host ns | Modelled ns |")
    print("|---|--:|--:|--:|--:|")
    for name in ("millpond", "rmm"):
        queries, records = (
            make_sum(traces, "raw", key, rows)(name) for key in ("stream_queries", "event_records")
        )
        host_ns = geometric_mean(trace.get_best("raw time", name, "ns_per_op") for trace in traces)
        modelled_ns = host_ns + (queries + records) * DRIVER_CALL_NS
        print(f"| {name} | {queries:.2f} | {records:.2f} | {host_ns:.0f} | {modelled_ns:.0f} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--program", type=Path, default=Path("build/bin/millpond"))
    parser.add_argument("--no-time", action="store_true")
    parser.add_argument("--charts", type=Path, metavar="FILE.svg", help="requires matplotlib")
    arguments = parser.parse_args()
    traces = [Trace(arguments.program, path) for path in arguments.traces]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(Trace.run_scenarios, traces))
    # Timed runs are serial and interleaved, so that noise affects all allocators equally.
    for trace in [] if arguments.no_time else traces * TIMING_ROUNDS:
        trace.run_scenario("time", ALLOCATOR_OPTIONS, "--time")
        trace.run_scenario("raw time", ["millpond"], "--time", "--raw-streams")
        trace.runs["raw time", "rmm"] = trace.runs["time", "rmm"]
    all_met = check_targets(traces, not arguments.no_time)
    if not arguments.no_time:
        print_raw_stream_table(traces)
    if arguments.charts:
        from charts import draw_charts

        def get_column(scenario: str, key: str) -> dict[str, dict[str, float]]:
            return {
                n: {t.path.stem: t.get_best(scenario, n, key) for t in traces}
                for n in ALLOCATOR_OPTIONS
            }

        panels = {"Wasted memory, MiB": (get_column("unconstrained", "wasted_bytes"), 2**20)}
        if not arguments.no_time:
            panels["Warm call, ns"] = get_column("time", "ns_per_op"), 1
            panels["99.9th percentile, ns"] = get_column("time", "ns_p999"), 1
        draw_charts(panels, arguments.charts)
    return int(not all_met)


if __name__ == "__main__":
    sys.exit(main())
