"""`millpond fit -- COMMAND`, and the out-of-memory message that recommends it."""

import json
import subprocess
import sys

import pytest
from programs import run
from running_jobs import GIB, MIB, MILLPOND

# It allocates 500 MiB, then 10 MiB per sample in two blocks. It rejects a batch above argv[2].
TRAINING_SOURCE = """
import ctypes, sys
runtime, batch = ctypes.CDLL("libcudart.so.13"), int(sys.argv[1])
print("training", batch)
if batch > int(sys.argv[2]):
    sys.exit("too few samples")
for mib in (500, 4 * batch, 6 * batch):
    if runtime.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(mib << 20)):
        sys.exit(3)
"""
TRAINING = [sys.executable, "-IS", "-c", TRAINING_SOURCE]


def run_fit(*arguments):
    result = subprocess.run(
        [MILLPOND, "fit", "--json", *arguments], capture_output=True, text=True, check=False
    )
    return result.returncode, json.loads(result.stdout), result.stderr


def test_reported_need_ignores_the_quota_and_suffices(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("MILLPOND_OPTIONS", "limit=1GiB")
        status, result, errors = run_fit("--", *TRAINING, "200", "999")
    assert (status, result["completed"]) == (0, True)
    assert "training 200" in errors
    assert 2500 * MIB <= result["peak_device_bytes"] <= 2600 * MIB
    run(MILLPOND, "run", "--emulate", result["peak_device_bytes"], "--", *TRAINING, 200, 999)


def test_peak_is_the_sum_over_concurrent_processes():
    parent = TRAINING_SOURCE + f"import subprocess; subprocess.run({[*TRAINING, '50', '99']!r})"
    _, result, _ = run_fit("--", sys.executable, "-IS", "-c", parent, "50", "99")
    assert 2000 * MIB <= result["peak_device_bytes"] <= 2100 * MIB


def test_search_finds_the_largest_batch():
    status, result, _ = run_fit("--capacity=2GiB", "--", *TRAINING, "{batch}", "999")
    assert (status, result["largest_batch"]) == (0, (2048 - 500) // 10)
    assert result["next_batch"]["peak_device_bytes"] > 2 * GIB
    assert len(result["runs"]) <= 10


def test_search_distinguishes_a_failure_that_is_not_out_of_memory():
    output = run(MILLPOND, "fit", "--capacity=2GiB", "--", *TRAINING, "{batch}", 3)
    assert "largest batch on 2.00 GiB is 3" in output
    assert "the capacity is not the cause" in output
    assert "too few samples" in output


def test_search_stays_within_its_range():
    flags = ["--capacity=2GiB", "--min-batch=2", "--max-batch=5"]
    _, result, _ = run_fit(*flags, "--", *TRAINING, "{batch}", "999")
    assert [entry["batch"] for entry in result["runs"]] == [2, 5]
    status, result, _ = run_fit("--capacity=100MiB", "--", *TRAINING, "{batch}", "999")
    assert (status, result["largest_batch"], result["next_batch"]["batch"]) == (1, None, 1)


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        (["--", "echo", "{batch}"], 2, "--capacity must give"),
        (["--max-batch=2", "--", "true"], 2, "needs {batch}"),
        (["--allocator=cub", "--", "true"], 2, "cannot be used with -- COMMAND"),
        (["--options=limt=1", "--", "true"], 2, "Invalid option"),
        (["trace.csv", "--capacity=1GiB"], 2, "not for a trace"),
        (["--", "/nonexistent"], 1, "cannot run /nonexistent"),
        (["--", "true"], 0, "used no device memory"),
    ],
)
def test_unusable_command_is_explained(arguments, status, expected):
    assert expected in run(MILLPOND, "fit", *arguments, status=status)


def test_out_of_memory_message_names_blocks_clients_and_next_steps(start_job):
    message = start_job().execute("""
for name, size in ((b"loader", 1), (b"model", 2), (b"model", 4), (b"loader", 3)):
    allocate_for_client(name, size * GIB)
result = try_allocate(millpond.default_pool(0), 3 * GIB)
""")
    assert "largest first, 4.00 GiB (model), 3.00 GiB (loader), 2.00 GiB (model), 1.00" in message
    assert "Client: model has 6.00 GiB, loader has 4.00 GiB." in message
    for expected in ("lower bound", "millpond fit -- COMMAND", "oom_snapshot", "millpond report"):
        assert expected in message
