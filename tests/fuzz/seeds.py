"""Writes a fuzzer's seed corpus and dictionary: seeds.py NAME OUTPUT_DIRECTORY."""

import json
import random
import re
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(TESTS / "bindings"))

from torch_snapshots import block, dump, entry, frames, freed, oom, segment  # noqa: E402


def read_files(pattern):
    return [path.read_bytes() for path in sorted(TESTS.glob(pattern))]


def extract_string_literals(*sources):
    """Extracts a parser's string literals, so that its dictionary follows the source."""
    text = "".join((TESTS.parent / source).read_text() for source in sources)
    text = re.sub(r"(?m)^#include.*|'\\?\"'", "", text)
    return re.findall(r'"((?:[^"\\\n]|\\.)*)"', text)


LARGE_NUMBERS = [str(2**bits + step) for bits in (32, 46, 63, 64) for step in (-1, 0)]


def make_options_seeds():
    seeds = [
        b"1.5 GB",
        b"limit=8GiB, fraction=0.5,max_growth=default,preallocate=4096,headroom=1mb",
        b"debug,allow_unrecorded_uses=false,oom_snapshot=oom.json,idle_seconds=2e1",
    ]
    tokens = extract_string_literals("allocator/base/options.cc", "allocator/base/size.cc")
    return seeds, [*tokens, *LARGE_NUMBERS, "nan", "inf", "1e308", "0x1p-1074"]


def make_table_seeds():
    sheet = b'\xef\xbb\xbfTitle\r\n"Stream";ID;op;Bytes\r\n0;1;ALLOC;4096.0\r\n\r\n1;1;free'
    longest_row = b'op,id,bytes,stream,stack\nalloc,1,5,0,"' + b"f" * 65522 + b'"\nfree,1,,0\n'
    tokens = extract_string_literals("bench/trace/csv.cc", "bench/trace/rmm_log.cc")
    return [*read_files("bench/samples/*.csv"), sheet, longest_row], [*tokens, *LARGE_NUMBERS]


def make_pickle_seeds():
    history = [
        entry("free_completed", 1024, 512),
        entry("segment_alloc", 8192, 4096),
        entry("alloc", 8192, 100, 7, frames=frames("f", "g"), user_metadata="loader"),
        oom(2**40, 2**33),
        *freed(8192, 100, 7),
        entry("segment_free", 8192, 4096),
    ]
    blocks = [
        block(512),
        block(512, "inactive"),
        block(2**45, "active_pending_free", address=2**58),
    ]
    seeds = [dump([], history, protocol=protocol) for protocol in (2, 5)]
    seeds.append(dump([segment(0, *blocks)]))
    seeds.append(dump([segment(0, block(9)), segment(0, *blocks, device=1)], [], history))
    tokens = extract_string_literals("bench/trace/torch_snapshot.cc", "bench/trace/torch_stacks.cc")
    return seeds, [f"\x8c{chr(len(token))}{token}" for token in tokens if " " not in token]


def make_snapshot_seeds():
    (sample,) = read_files("bench/samples/snapshot-v1.json")
    small = json.loads(sample) | {"explanation": "Full.", "rungs": []}
    small["blocks"][0] |= {"client": "loader", "stack": "f (a.py:1)\ng (a.py:2)"}
    small["blocks"][1]["state"] = "pending"
    seeds = [json.dumps(small, sort_keys=is_sorted).encode() for is_sorted in (False, True)]
    arguments = {"Bytes": 8, "Addr": 512, "Device Id": 0, "Device Type": 1, "Total Allocated": 16}
    scope = {"cat": "python_function", "name": "a.py(1): f", "ts": 0, "dur": 2}
    events = [scope, {"name": "[memory]", "ts": 1, "args": arguments}]
    seeds.append(json.dumps({"traceEvents": events}).encode())
    parts = ("failure_snapshot", "profile_events", "profile_stacks", "torch_profile")
    sources = (f"bench/trace/{part}.cc" for part in parts)
    tokens = extract_string_literals(*sources, "allocator/base/formats.h")
    return [sample, *seeds], [
        *(f'"{token}"' for token in tokens),
        *LARGE_NUMBERS,
        "\\u001b",
        "1e999",
    ]


def make_log_seeds():
    error = "\x1b[31mRuntimeError:\x1b[0m CUDA error: out of memory\n"
    cell = {"cell_type": "code", "source": ["train()"], "outputs": [{"traceback": [error]}]}
    seeds = [
        error.encode("utf-16"),
        ("x" * 32_750 + error).encode(),  # Long lines are read in parts.
        json.dumps({"message": error}).encode(),
        json.dumps({"cells": [cell]}, indent=1).encode(),
    ]
    parts = ["patterns", "frameworks", "millpond_messages", "scanner", "memory_usage"]
    parts += ["log_context", "numbers"]
    tokens = extract_string_literals(*(f"bindings/cli/doctor/log/{part}.cc" for part in parts))
    controls = ["\x1b]0;", "\xc2\x9b", "\xc2\xa0", "\xe2\x80\xae", "\\u001b"]
    return [*read_files("bindings/logs/*.log"), *seeds], [*tokens, *controls, "1e999", "0x1p9"]


def make_ipc_seeds():
    """A message is its version, its type index and its fields, which here are mostly zero."""
    header_by_type = [bytes([2, *bytes(7), index, *bytes(7)]) for index in range(15)]
    sizes = (0, 8, 16, 24, 32, 72)
    messages = [header + bytes(size) for header in header_by_type for size in sizes]
    # A StatusResponse with one pool, one client and one failure. One of the sizes fits Statistics.
    one = bytes([1, *bytes(7)])
    pool_end = one + one + b"c" + bytes(24) + one + bytes(16) + one + b"f"
    messages += [header_by_type[10] + bytes(8) + one + bytes(8 * n) + pool_end for n in range(40)]
    return [*messages, b"mp2:ffffffffffffffff:1:7f0000200000:2a"], ["mp2:", "0x", "\xff" * 8]


def make_pool_seeds():
    """The first two bytes select the device configuration, and the rest select operations."""
    return [bytes([0, n]) + random.Random(n).randbytes(2000) for n in range(0, 256, 3)], []


def write_seeds(name, output_directory):
    generators = {
        "options": make_options_seeds,
        "table": make_table_seeds,
        "pickle": make_pickle_seeds,
        "snapshot": make_snapshot_seeds,
        "log": make_log_seeds,
        "ipc": make_ipc_seeds,
        "pool": make_pool_seeds,
    }
    seeds, tokens = generators[name]()
    (output_directory / "corpus").mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds):
        (output_directory / f"corpus/seed-{index}").write_bytes(seed)
    # libFuzzer accepts dictionary entries of up to 64 bytes.
    escaped_tokens = {
        "".join(f"\\x{ord(c):02x}" for c in token) for token in tokens if 0 < len(token) <= 64
    }
    lines = ["# Written by seeds.py", *(f'"{token}"' for token in sorted(escaped_tokens))]
    (output_directory / "tokens.dict").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    write_seeds(sys.argv[1], Path(sys.argv[2]))
