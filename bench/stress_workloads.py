#!/usr/bin/env python3
"""Replays worst-case workloads at two lengths, and fails if the time scales superlinearly."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

KIB, MIB = 1 << 10, 1 << 20
# Block id, size in bytes (0 for a free), and stream.
Rows = Iterator[tuple[int, int, int]]
Result = dict[str, Any]


def generate_plain(count: int) -> Rows:
    """A typical job: mixed sizes, each freed after 100 allocations."""
    randrange = random.Random(1).randrange
    sizes = [randrange(256, 4 * MIB >> randrange(14)) for _ in range(500)]
    for block_id in range(count):
        yield block_id, sizes[block_id % 500], 0
        if block_id >= 100:
            yield block_id - 100, 0, 0


def generate_growing(count: int) -> Rows:
    """Monotonically growing blocks, with 100 small blocks that are never freed."""
    for block_id in range(count):
        yield block_id, MIB + 2048 * MIB * block_id // count, 0
        if block_id % (count // 100) == 0:
            yield count + block_id, MIB, 0
        if block_id >= 2:
            yield block_id - 2, 0, 0


def generate_checkerboard(count: int) -> Rows:
    """Frees every other block, then allocates blocks that are larger than any free block."""
    yield from ((block_id, 8 * KIB, 0) for block_id in range(count))
    yield from ((block_id, 0, 0) for block_id in range(0, count, 2))
    yield from ((count + block_id, 12 * KIB, 0) for block_id in range(count // 2))


def generate_large_checkerboard(count: int) -> Rows:
    """As generate_checkerboard, with blocks large enough for page remapping."""
    count //= 10
    yield from ((block_id, MIB, 0) for block_id in range(count))
    yield from ((block_id, 0, 0) for block_id in range(0, count, 2))
    yield from ((count + block_id, 3 * MIB // 2, 0) for block_id in range(count // 2))


def generate_one_bin(count: int) -> Rows:
    """Thousands of free blocks of nearly equal size, reused in random order."""
    randrange = random.Random(2).randrange
    free_block_count = count // 50
    for block_id in range(2 * free_block_count):
        yield block_id, 8 * MIB + 256 * randrange(1000) if block_id % 2 else MIB, 0
    yield from ((block_id, 0, 0) for block_id in range(1, 2 * free_block_count, 2))
    for block_id in range(2 * free_block_count, count):
        yield block_id, 8 * MIB + 256 * randrange(900), 0
        yield block_id, 0, 0


def generate_many_streams(count: int) -> Rows:
    """Allocations on 256 streams in random order."""
    randrange = random.Random(3).randrange
    pending_frees: deque[tuple[int, int, int]] = deque()
    for block_id in range(count):
        stream = randrange(256)
        yield block_id, randrange(256, 32 * MIB >> randrange(12)), stream
        pending_frees.append((block_id, 0, stream))
        if len(pending_frees) > 500:
            yield pending_frees.popleft()


def generate_nearly_full(count: int) -> Rows:
    """Repeats a fragmenting step on a device with 1.04 times the peak allocated bytes."""
    generator = random.Random(4)
    sizes = [generator.randrange(8 * MIB, 400 * MIB) for _ in range(100)]
    for first in range(0, count, 100):
        for half in (first, first + 50):
            yield from ((half + n, sizes[half - first + n], 0) for n in range(50))
            yield from ((half + n, 0, 0) for n in range(0, 50, 2))
        yield from ((first + n, 0, 0) for n in range(1, 100, 2))


WORKLOADS = {
    "plain": generate_plain,
    "growing": generate_growing,
    "checkerboard": generate_checkerboard,
    "large_checkerboard": generate_large_checkerboard,
    "one_bin": generate_one_bin,
    "many_streams": generate_many_streams,
    "nearly_full": generate_nearly_full,
}


def replay_workload(program: Path, workload: Callable[[int], Rows], count: int) -> Result:
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
        file.write("op,id,bytes,stream\n")
        file.writelines(
            f"{'alloc' if size else 'free'},{n},{size or ''},{s}\n"
            for n, size, s in workload(count)
        )
        file.flush()
        capacity, seconds = 2**42, []
        for _ in range(3):
            command = [str(program), "replay", file.name, "--json", "--capacity", str(capacity)]
            start = time.perf_counter()
            result: Result = json.loads(
                subprocess.run(command, capture_output=True, check=True).stdout
            )
            seconds.append(time.perf_counter() - start)
            capacity = (
                result["peak_live_bytes"]
                * (104 if workload is generate_nearly_full else 400)
                // 100
            )
    return result | {"seconds": min(seconds[1:])}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--program", type=Path, default=Path("build/bin/millpond"))
    arguments = parser.parse_args()
    print(
        "| Workload | Rows | Million rows per second | Time for ten times the rows | Held"
        " | Address space / capacity | Calls, second half |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    max_scaling = 0.0
    for name, workload in WORKLOADS.items():
        if arguments.workloads and name not in arguments.workloads:
            continue
        short_run, long_run = (
            replay_workload(arguments.program, workload, count) for count in (50_000, 500_000)
        )
        scaling = long_run["seconds"] / short_run["seconds"]
        max_scaling = max(max_scaling, scaling)
        cells = (
            name.replace("_", " "),
            f"{long_run['rows']:,}",
            f"{long_run['rows'] / long_run['seconds'] / 1e6:.2f}",
            f"{scaling:.1f}",
            f"{long_run['peak_held_bytes'] / long_run['peak_live_bytes']:.2f}",
            f"{long_run['peak_address_bytes'] / long_run['capacity_bytes']:.1f}",
            str(long_run["memory_calls_second_half"]),
        )
        print(f"| {' | '.join(cells)} |", flush=True)
    return int(max_scaling > 12)


if __name__ == "__main__":
    sys.exit(main())
