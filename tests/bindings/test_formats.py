"""Tests of the input file formats, and of the snapshot written on an out-of-memory failure."""

import gzip
import json
import os
import pickle
import resource
import subprocess
import sys

import pytest
from programs import BUILD, ROOT, run
from torch_profiles import dump_profile, make_memory_event
from torch_snapshots import block, dump, entry, frames, freed, oom, segment

MILLPOND = BUILD / "bin/millpond"
SAMPLES = ROOT / "tests/bench/samples"
MIB = 1 << 20
HEADER = b"op,id,bytes,stream\n"
RMM_HEADER = b"Thread,Time,Action,Pointer,Size,Stream\n"
A, B, C = (0x7F0000000000 + 64 * MIB * i for i in range(3))


def run_with_stdin(data, *arguments, expected_status=0, **run_options):
    process = subprocess.run(
        [MILLPOND, *map(str, arguments), "-", "--json"],
        input=data,
        capture_output=True,
        check=False,
        timeout=20,
        **run_options,
    )
    assert process.returncode == expected_status, process.stdout + process.stderr
    return process


def replay(data, *arguments):
    process = run_with_stdin(data, "replay", *arguments)
    result = json.loads(process.stdout)
    result.setdefault("warnings", [])
    assert process.stderr.decode().count("millpond: warning:") == len(result["warnings"])
    return result


def replay_and_summarize(data, *arguments):
    result = replay(data, *arguments)
    return result["rows"], result["streams"], result["peak_live_bytes"]


def limit_memory():
    resource.setrlimit(resource.RLIMIT_AS, (512 * MIB, 512 * MIB))


def replay_expecting_error(data, *arguments):
    return run_with_stdin(
        data, "replay", *arguments, expected_status=2, preexec_fn=limit_memory
    ).stderr.decode()


@pytest.mark.parametrize("name", ["trace-v1.csv", "trace-v2.csv"])
def test_v1_and_v2_traces_load_without_warnings(name):
    data = (SAMPLES / name).read_bytes()
    assert replay_and_summarize(data) == (7, 2, 3004096)
    assert replay(data)["warnings"] == []


def test_fit_includes_the_request_at_which_a_trace_ends():
    data = (SAMPLES / "trace-v3.csv").read_bytes()
    assert replay_and_summarize(data) == (4, 2, 3004096)
    result = json.loads(run_with_stdin(data, "fit").stdout)
    assert result["min_capacity_bytes"] >= result["peak_live_bytes"] == 11000000
    assert (result["is_lower_bound"], result["failed_request_bytes"]) == (True, 8000000)

    recovered = json.loads(run_with_stdin(data + b"alloc,2,100,0\n", "fit").stdout)
    assert (recovered["is_lower_bound"], recovered["peak_live_bytes"]) == (False, 3004096)
    assert "not replayed" in recovered["warnings"][0]


def test_fit_reports_a_lower_bound_for_every_format_that_ends_at_a_failure():
    rmm_log = RMM_HEADER + b"1,0,allocate,0x100,1000,0x0\n1,0,allocate failure,0x0,9000,0x0\n"
    for data, expected_bytes in (
        (rmm_log, 10000),
        (HEADER + b"oom,,9000,\n", 9000),
        ((SAMPLES / "snapshot-v1.json").read_bytes(), 12 * MIB),
    ):
        result = json.loads(run_with_stdin(data, "fit").stdout)
        assert (result["is_lower_bound"], result["peak_live_bytes"]) == (True, expected_bytes)


def test_trace_with_more_streams_than_a_replay_uses_opens():
    rows = b"".join(b"alloc,%d,512,%d\nfree,%d,,%d\n" % (i, i, i, i) for i in range(70_000))
    result = json.loads(
        run_with_stdin(HEADER + rows, "replay", "--capacity=0", expected_status=1).stdout
    )
    assert (result["rows"], result["streams"]) == (140_000, 4096)
    assert "70000 streams" in result["warnings"][0]


def test_v1_snapshot_loads_in_any_key_order():
    data = (SAMPLES / "snapshot-v1.json").read_bytes()
    stored = json.loads(data)
    for text in (data, json.dumps(stored, indent=2, sort_keys=True).encode()):
        expected_bytes = stored["statistics"]["live_bytes"] + stored["requested_bytes"]
        assert replay_and_summarize(text) == (3, 2, expected_bytes)


@pytest.mark.parametrize(
    "data",
    [
        b"op,id,bytes,stream,trace_version=4\nalloc,1,5,0\n",
        b"kind;block;trace_version=4;size\n",
        b'{"format": "millpond-snapshot", "version": 4, "blocks": [{}]}',
    ],
)
def test_newer_version_is_rejected(data):
    assert "has version 4" in replay_expecting_error(data)
    assert "use a newer Millpond" in replay_expecting_error(data)


def test_version_field_is_not_counted_as_column():
    assert "5 fields" in replay_expecting_error(
        b"op,id,bytes,stream,trace_version=2\nalloc,1,1,024,0\n"
    )


@pytest.mark.parametrize(
    ("prefix", "last_row"),
    [
        (b"op,id,bytes,stream,trace_version=2\nalloc,1,100,0\n", b"alloc,2,5000,12"),
        (b"op,id,stream,bytes\nalloc,1,0,100\n", b"alloc,2,0,5000"),
        (b"op,id,stream,bytes,client\nalloc,1,0,100,a\n", b"alloc,2,0,5000"),
        (HEADER + b"alloc,1,100,12\n", b"alloc,2,5000,1"),
        (b"op,id,bytes,stream,stack\nalloc,1,100,12\n", b'alloc,2,5000,"1'),
        (RMM_HEADER + b"1,0,allocate,0x10,100,0\n", b"1,0,allocate,0x20,5000,0x55"),
    ],
)
def test_truncated_last_row_is_ignored_with_warning(prefix, last_row):
    for length in range(1, len(last_row) + 1):
        result = replay(prefix + last_row[:length])
        assert (result["rows"], result["peak_live_bytes"]) == (1, 100)
        assert "truncated in line 3" in result["warnings"][0]


def test_unambiguous_last_row_needs_no_newline():
    result = replay(HEADER + b"alloc,1,100,0\nalloc,2,5000,0")
    assert (result["peak_live_bytes"], result["warnings"]) == (5100, [])
    assert "is not live" in replay_expecting_error(HEADER + b"alloc,1,100,0\nfree,2,,0")


@pytest.mark.parametrize("zero_count", [1, 300_000])
def test_trailing_zero_bytes_are_treated_as_truncation(zero_count):
    result = replay(HEADER + b"alloc,1,100,0\nalloc,2,50" + bytes(zero_count))
    assert result["peak_live_bytes"] == 100
    assert "truncated" in result["warnings"][0]


def test_unmatched_quote_is_rejected():
    rows = b'alloc,1,5,0,"open\nalloc,2,5,0,a\nalloc,3,5,0,"b"\n'
    assert "line 2: a quote is not closed" in replay_expecting_error(
        b"op,id,bytes,stream,client\n" + rows
    )


def test_rmm_log_loads_unmodified():
    data = (SAMPLES / "rmm-log.csv").read_bytes()
    # The null and legacy streams are the same stream. Each per-thread stream is distinct.
    assert replay_and_summarize(data) == (8, 4, 3004096)
    assert "(1, the last for 83.82 GiB)" in replay(data)["warnings"][0]
    assert "line 11: the Pointer field is '0xzz'" in replay_expecting_error(
        data + b"1,0,free,0xzz,1,0\n"
    )
    assert "already free" in replay(data + b"1,0,free,0x7f1000400000,1,0\n")["warnings"][0]


def make_wrapped_snapshot(protocol=4):
    """A and B predate the history, which starts between A's free_requested and free_completed."""
    history = [
        entry("free_completed", A, 8 * MIB),
        entry("segment_alloc", C, 20 * MIB),
        entry("alloc", C, 20 * MIB, stream=0x55D0C0FFEE00, frames=frames("forward")),
        entry("alloc", A, 3 * MIB),
        entry("snapshot", 0, 0),
        *freed(C, 20 * MIB, stream=0x55D0C0FFEE00),
        entry("segment_free", C, 20 * MIB),
    ]
    segments = [
        segment(A, block(3 * MIB), block(5 * MIB, "inactive")),
        segment(B, block(2 * MIB, requested_size=1000)),
    ]
    return dump(segments, history, protocol=protocol)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_blocks_from_before_the_history_are_allocated_first(protocol):
    assert replay_and_summarize(make_wrapped_snapshot(protocol)) == (6, 2, 23 * MIB + 1000)
    assert replay(make_wrapped_snapshot(protocol))["recorded_peak_held_bytes"] == 30 * MIB


def test_fit_and_bench_accept_torch_snapshot():
    fit = json.loads(run_with_stdin(make_wrapped_snapshot(), "fit").stdout)
    assert fit["min_capacity_bytes"] > fit["peak_live_bytes"] == 23 * MIB + 1000
    bench = json.loads(
        run_with_stdin(make_wrapped_snapshot(), "bench", "--allocator=cuda-malloc").stdout
    )
    assert bench["results"][0]["peak_live_bytes"] == fit["peak_live_bytes"]


def test_block_stays_allocated_until_free_completed():
    requested, completed = freed(A, 100)
    history = [entry("alloc", A, 100), requested, entry("alloc", B, 10), completed]
    assert replay_and_summarize(dump([], history)) == (3, 1, 110)
    assert replay_and_summarize(dump([], history[:-1])) == (3, 1, 100)
    for state in ("active_pending_free", "active_awaiting_free"):
        pending = [segment(C, block(7, state))]
        assert replay_and_summarize(dump(pending, history)) == (4, 1, 117)


def test_missing_free_is_inserted_with_warning():
    result = replay(dump([], [entry("alloc", A, 100), entry("alloc", A, 60)]))
    assert (result["rows"], result["peak_live_bytes"]) == (3, 100)
    assert "missing" in result["warnings"][0]


def test_snapshot_without_history_loads_live_blocks():
    segments = [segment(A, block(MIB), block(MIB, "inactive"), block(512))]
    for data in (dump(segments, []), pickle.dumps(segments), pickle.dumps({"segments": segments})):
        assert replay_and_summarize(data) == (2, 1, MIB + 512)
        assert "_record_memory_history" in replay(data)["warnings"][0]


def test_gpu_that_failed_is_default():
    busy = [entry("alloc", A + i, 1) for i in range(9)]
    failed = [entry("alloc", A, 100), oom(500, 0) | {"time_us": 1}]
    recovered = [oom(500, 0) | {"time_us": 2}, entry("alloc", A, 200), entry("alloc", B, 1)]
    result = replay(dump([], busy, failed, recovered))
    assert result["peak_live_bytes"] == 100
    assert "GPU 1, which ran out of memory" in result["warnings"][0]

    busy = [make_memory_event(i, A + i, 1) for i in range(9)]
    failed = [make_memory_event(1, A, 100, device=3), make_memory_event(2, None, 500, device=3)]
    assert replay(dump_profile(*busy, *failed))["peak_live_bytes"] == 100
    assert replay(dump_profile(*busy, *failed), "--gpu=0")["peak_live_bytes"] == 9


def test_profile_is_replayed_in_time_order_with_earlier_blocks():
    events = [
        make_memory_event(3.5, A, -100, allocated=950, reserved=4096),
        make_memory_event(1, A, 100, allocated=1100, reserved=2048),
        make_memory_event(2, B, -50, allocated=1050, reserved=4096),
        make_memory_event(2, C, 7777, device=-1),
    ]
    for data in (dump_profile(*events), json.dumps(events).encode()):
        result = replay(data)
        assert (result["rows"], result["peak_live_bytes"]) == (5, 1100)
        assert result["recorded_peak_held_bytes"] == 4096
        assert "950 B" in result["warnings"][0]
    assert "truncated after 3 events" in replay(dump_profile(*events)[:-20])["warnings"][0]


def test_gzip_input_gives_same_result_in_every_format():
    inputs = [path.read_bytes() for path in SAMPLES.iterdir()]
    inputs += [dump([], [entry("alloc", A, 100)]), dump_profile(make_memory_event(1, A, 100))]
    for data in inputs:
        two_members = gzip.compress(data[:20]) + gzip.compress(data[20:])
        assert replay_and_summarize(two_members) == replay_and_summarize(data)


def test_gzip_file_with_excessive_ratio_is_rejected(tmp_path):
    path = tmp_path / "huge.json.gz"
    path.write_bytes(gzip.compress(b'{"a": "') + gzip.compress(b" " * MIB) * 200)
    assert "expands more than 200 times" in run(MILLPOND, "replay", path, status=2)


def test_gpu_with_most_entries_is_default():
    segments = [segment(A, block(100)), segment(B, block(5000), device=2)]
    data = dump(segments, [], [], [entry("alloc", B, 5000)])
    assert replay_and_summarize(data) == (1, 1, 5000)
    assert "GPUs 0, 2" in replay(data)["warnings"][0]
    assert replay_and_summarize(data, "--gpu=0") == (1, 1, 100)
    assert "only for 0, 2" in replay_expecting_error(data, "--gpu=1")


def test_failed_request_is_reported_and_not_replayed():
    result = replay(dump([], [entry("alloc", A, 100), oom(1 << 40, 0)]))
    assert result["peak_live_bytes"] == 100
    assert "1.00 TiB" in result["warnings"][0]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickle_does_not_execute_code(tmp_path, protocol):
    class CodeExecutingObject:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert "'posix.mkdir', which would run code" in replay_expecting_error(
        dump([CodeExecutingObject()], protocol=protocol)
    )
    assert list(tmp_path.iterdir()) == []


def make_cyclic_snapshot():
    segments = []
    segments.append(segments)
    return dump(segments)


def make_snapshot_with_many_keys():
    return dump([], [entry("alloc", A, 1) | dict.fromkeys(range(100_000))] * 100_000)


INVALID_FILES_BY_MESSAGE = {
    "is not a dict": make_cyclic_snapshot,
    "references the same lists": lambda: dump([segment(A, *[block(0)] * 100_000)] * 100_000),
    "too many times": lambda: dump([], *[[entry("alloc", A, 1)] * 100_000] * 200),
    "more keys": make_snapshot_with_many_keys,
    "nested too deeply": lambda: b"\x80\x04" + b"(" * 1_000_000,
    "far more objects": lambda: b"\x80\x04N" + b"\x85" * 20_000_000 + b".",
    "longer than 16 MiB": lambda: b"\x80\x04\x8d" + (2**62).to_bytes(8, "little"),
    "memo index is too large": lambda: b"\x80\x04]r\xff\xff\xff\xff.",
    "memo index is undefined": lambda: b"\x80\x04h\x09.",
    "stack underflow": lambda: b"\x80\x04a.",
    "value of the wrong type": lambda: b"\x80\x04K\x01K\x02a.",
    "protocol 6": lambda: b"\x80\x06N.",
    "protocol 0 or 1": lambda: dump([], protocol=0),
    "truncated": lambda: make_wrapped_snapshot()[:-40],
    "not a PyTorch memory snapshot": lambda: pickle.dumps({"weights": [1.0]}),
    "reserved no GPU memory": lambda: dump([], []),
    "the 'size' of a trace entry": lambda: dump([], [entry("alloc", A, -1)]),
    "exceeds the maximum": lambda: dump([], [entry("alloc", A, 2**58)]),
    "a block's state": lambda: dump([segment(A, block(1, "unknown_state"))]),
    "compressed twice": lambda: gzip.compress(gzip.compress(HEADER)),
    "gzip data is truncated": lambda: gzip.compress(HEADER + b"alloc,0,1,0\n")[:-9],
    "gzip data is corrupt": lambda: gzip.compress(HEADER + b"alloc,0,1,0\n")[:-8] + bytes(8),
    "profile_memory=True": lambda: dump_profile(make_memory_event(1, A, 9, device=-1)),
    "event 1 has no integer 'Addr'": lambda: dump_profile(make_memory_event(1, "text", 9)),
    "event 1 has no integer 'Bytes'": lambda: dump_profile(make_memory_event(1, A, -(2**63))),
    "depth exceeds 100": lambda: b'{"traceEvents":' + b"[" * 1000,
    "JSON value is longer": lambda: b'{"traceEvents": "' + b" " * 17 * MIB,
    "invalid JSON at byte 18": lambda: b'{"traceEvents": [}  ',
    "export_chrome_trace": lambda: b"[[1, 2], [[3], [4]]]",
    "not a snapshot written by": lambda: b'{"a":' + b"[" * 10_000_000,
    "depth exceeds 16": lambda: b'{"format": "millpond-snapshot", "a":' + b"[" * 17,
    "cannot hold the 9 requested": lambda: dump([segment(A, block(1) | {"requested_size": 9})]),
    "overflows the address space": lambda: json.dumps(
        {"blocks": [{"state": "cached", "address": 2**64 - 1, "size": 2}]}
    ).encode(),
    "Out of host memory": lambda: b'{"a": "' + b" " * 400 * MIB,
    "a block is not an object": lambda: b'{"blocks": [1]}',
    "has no key 'version'": lambda: b'{"format": "millpond-snapshot"}',
    "invalid JSON": lambda: b'{"format": invalid}',
}


@pytest.mark.parametrize("message", INVALID_FILES_BY_MESSAGE)
def test_invalid_file_is_rejected_within_memory_limit(message):
    assert message in replay_expecting_error(INVALID_FILES_BY_MESSAGE[message]())


def test_oversized_snapshot_is_rejected_before_reading(tmp_path):
    with (tmp_path / "huge.json").open("w") as file:
        file.write('{"format":')
        file.truncate(2**30 + 1)
    command = ["sh", "-c", 'ulimit -v 500000; exec "$@"', "sh", MILLPOND, "replay", file.name]
    assert "at most 1 GiB" in run(*command, status=2)


def test_repeated_failures_in_log_use_bounded_memory():
    log = b"Action,Pointer,Size,Stream\nallocate,10,1,0\n" + b"allocate failure,0,1,0\n" * 6_000_000
    process = run_with_stdin(log, "replay", "--capacity", "1GiB", preexec_fn=limit_memory)
    assert b"are not replayed (6000000," in process.stderr


def test_shared_stack_is_parsed_once():
    deep_stack = frames("f") * 100_000
    history = [entry("alloc", A + i, 1, frames=deep_stack) for i in range(50_000)]
    assert replay_and_summarize(dump([], history)) == (50_000, 1, 50_000)


def run_python_script(script, *flags):
    prefix = """
import millpond, pathlib, pytest
MiB = 1 << 20
def expect_out_of_memory(pool, size):
    with pytest.raises(millpond.OutOfMemoryError, match="Out of memory on GPU 0"):
        pool.allocate(size)
"""
    arguments = [MILLPOND, "run", "--emulate=1GiB", *flags, "--", sys.executable]
    return run(*arguments, "-c", prefix + script)


def read_requested_bytes(directory):
    return {
        path.name: json.loads(path.read_text())["requested_bytes"] for path in directory.iterdir()
    }


def test_out_of_memory_writes_pool_snapshot(tmp_path):
    path = tmp_path / "oom.json"
    output = run_python_script(f"""
pool = millpond.Pool(0, oom_snapshot=pathlib.Path({str(path)!r}))
pool.allocate(600 * MiB), pool.allocate(1000)
expect_out_of_memory(pool, 500 * MiB)
""")
    assert f"millpond report {path}" in output
    snapshot = json.loads(path.read_text())
    assert (snapshot["format"], snapshot["version"]) == ("millpond-snapshot", 1)
    assert "requested 500.00 MiB" in snapshot["explanation"]
    assert snapshot["statistics"]["live_bytes"] == 600 * MIB + 1000
    assert {"name": "grow", "count": 2, "tried": True} in snapshot["rungs"]
    blocks = snapshot["blocks"]
    assert {item["requested"] for item in blocks if item["state"] == "live"} == {1000, 600 * MIB}
    assert sum(item["size"] for item in blocks) == snapshot["statistics"]["held_bytes"]


def test_retry_loop_keeps_first_and_latest_snapshots_and_user_files(tmp_path):
    (tmp_path / "oom.json").write_text('{"requested_bytes": "mine"}')
    run_python_script(
        f"""
for extra in range(300):
    expect_out_of_memory(millpond.Pool(0), 2000 * MiB + extra)
pathlib.Path({str(tmp_path / "oom.2.json")!r}).write_text('{{"requested_bytes": "edited"}}')
for extra in range(300, 600):
    expect_out_of_memory(millpond.Pool(0), 2000 * MiB + extra)
""",
        f"--options=oom_snapshot={tmp_path}/oom.json",
    )
    assert read_requested_bytes(tmp_path) == {
        "oom.json": "mine",
        "oom.2.json": "edited",
        "oom.3.json": 2000 * MIB + 599,
        "oom.4.json": 2000 * MIB,
    }


def test_restarted_job_keeps_latest_failure_in_named_file_and_bounds_file_count(tmp_path):
    arguments = ["replay", "--capacity=0", f"--options=oom_snapshot={tmp_path}/oom.json"]
    for size in range(1, 35):
        run_with_stdin(HEADER + b"alloc,1,%d,0\n" % size, *arguments, expected_status=1)
    requests = read_requested_bytes(tmp_path)
    assert (len(requests), requests["oom.json"], requests["oom.2.json"]) == (32, 34, 1)


def test_snapshot_write_failure_does_not_mask_out_of_memory(tmp_path):
    script = f"""
pool = millpond.Pool(0, oom_snapshot={str(tmp_path / "absent/oom.json")!r})
for extra in range(3):
    expect_out_of_memory(pool, 2000 * MiB + extra)
pool.set_options(oom_snapshot=None)
expect_out_of_memory(pool, 2000 * MiB)
for bad in (True, "", "a,limit=1"):
    with pytest.raises(ValueError):
        pool.set_options(oom_snapshot=bad)
"""
    assert run_python_script(script).count("the snapshot was not written") == 1


def test_truncated_snapshot_loads_complete_blocks():
    data = (SAMPLES / "snapshot-v1.json").read_bytes()
    second_block = data.index(b'{"address"', data.index(b'"state":"live"'))
    result = replay(data[: second_block + 15])
    assert result["rows"] == 2
    assert "truncated" in result["warnings"][0]
    assert "truncated before its blocks" in replay_expecting_error(data[:200])


def test_recorded_trace_header_has_version(tmp_path):
    run_python_script("millpond.default_pool().allocate(1000)", f"--trace={tmp_path}/job.csv")
    data = (tmp_path / "job.csv").read_bytes()
    assert data.splitlines()[0].endswith(b",trace_version=3")
    assert replay_and_summarize(data) == (1, 1, 1000)


def test_trace_and_summary_cover_explicit_pools_and_the_final_failure(tmp_path):
    script = """
millpond.Pool(0).allocate(700 * MiB)
first, second = millpond.Pool(0), millpond.Pool(0)
first.allocate(300 * MiB), second.allocate(400 * MiB)
expect_out_of_memory(second, 500 * MiB)
"""
    output = run_python_script(script, f"--trace={tmp_path}/job.csv", "--summary")
    assert "3 allocations, 1 failures; at the peak 700.00 MiB live" in output
    assert [path.name for path in tmp_path.iterdir()] == ["job.csv"]
    assert "at least 1.17 GiB" in run(MILLPOND, "fit", tmp_path / "job.csv")
