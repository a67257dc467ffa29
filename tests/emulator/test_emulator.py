"""The emulator under `millpond run --emulate`, its prices, and the GPU check that compares it."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("MILLPOND_BUILD", ROOT / "build"))
MILLPOND = BUILD / "bin/millpond"
EMULATE = [MILLPOND, "run", "--emulate", "1GiB", "--without-millpond", "--"]
PRELUDE = """
import ctypes, os, sys
from ctypes import byref, c_uint64, c_void_p
runtime, driver = ctypes.CDLL("libcudart.so.13"), ctypes.CDLL("libcuda.so.1")
assert runtime.cudaSetDevice(0) == 0
"""
VIOLATION = PRELUDE + "driver.cuMemFree_v2(c_uint64(512))\n"


def run_command(*arguments, **environment):
    return subprocess.run(
        arguments,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
        timeout=60,
    )


@pytest.mark.parametrize(
    ("script", "expected_status"),
    [
        (PRELUDE, 0),
        (VIOLATION, 1),
        (VIOLATION + "os._exit(0)", 1),
        (VIOLATION + "sys.exit(7)", 7),
    ],
    ids=["clean", "exit", "_exit", "failure"],
)
def test_violation_turns_exit_status_0_into_1(script, expected_status):
    result = run_command(*EMULATE, sys.executable, "-c", script)
    assert result.returncode == expected_status, result.stderr
    assert ("the emulator reported violations" in result.stderr) == (expected_status == 1)


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_violation_in_child_fails_the_command_but_not_the_child(shell):
    script = '"$0" -c "$1"; echo child $?; exit 0'
    result = run_command(*EMULATE, shell, "-c", script, sys.executable, VIOLATION)
    assert (result.returncode, result.stdout) == (1, "child 0\n")


def test_memory_pool_attributes_follow_allocations():
    script = """
RESERVED, RESERVED_HIGH, USED, USED_HIGH = 5, 6, 7, 8
MIB = 1 << 20
pool, first, second = c_void_p(), c_uint64(), c_uint64()
assert driver.cuDeviceGetDefaultMemPool(byref(pool), 0) == 0
def get_usage():
    values = {key: c_uint64() for key in (RESERVED, RESERVED_HIGH, USED, USED_HIGH)}
    for key, value in values.items():
        assert driver.cuMemPoolGetAttribute(pool, key, byref(value)) == 0
    return [value.value / MIB for value in values.values()]
assert driver.cuMemAllocAsync(byref(first), c_uint64(3 * MIB), None) == 0
assert driver.cuMemAllocAsync(byref(second), c_uint64(8 * MIB), None) == 0
assert driver.cuMemFreeAsync(second, None) == 0
assert get_usage() == [4, 12, 3, 11], get_usage()
assert driver.cuMemPoolSetAttribute(pool, USED_HIGH, byref(c_uint64(1))) == 1
assert driver.cuMemPoolSetAttribute(pool, USED, byref(c_uint64(0))) == 1
assert driver.cuMemPoolSetAttribute(pool, USED_HIGH, byref(c_uint64(0))) == 0
assert get_usage() == [4, 12, 3, 3], get_usage()
"""
    result = run_command(*EMULATE, sys.executable, "-c", PRELUDE + script)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("flags", "expected_prices", "expected_microseconds"),
    [([], "h100", 35 + 30), (["--prices", "a100"], "a100", 193 + 1.5 + 36 + 26)],
)
def test_replay_uses_selected_prices(tmp_path, flags, expected_prices, expected_microseconds):
    trace = tmp_path / "trace.csv"
    trace.write_text("op,id,bytes,stream\nalloc,1,2097152,0\nfree,1,2097152,0\n")
    output = run_command(MILLPOND, "replay", trace, "--allocator", "cuda-malloc", "--json", *flags)
    result = json.loads(output.stdout)
    assert result["prices"] == expected_prices
    assert result["modelled_driver_ms"] == pytest.approx(expected_microseconds / 1000)


HOST_HANDLE = "byte 7, memory type 1, not charged to the device"
EXPECTED_PROBE_RESULTS = {
    "map-part-of-a-handle": "801",
    "map-from-an-offset": "801",
    "range-of-a-mapping": f"offset 0, size {8 << 20}",
    "range-of-a-malloc": f"offset 0, size {3 << 20}",
    "host-handle-beside-a-device-handle": HOST_HANDLE,
    "host-numa-handle-beside-a-device-handle": HOST_HANDLE,
    "free-behind-a-kernel": "waits",
    **{
        f"{call}-behind-a-kernel": "does not wait"
        for call in ("create", "map", "set-access", "unmap", "release", "malloc")
    },
    "blocking-stream-event-behind-a-legacy-kernel": "waits",
    "blocking-stream-event-during-capture": "waits, capturing, end capture 0",
    "empty-fork-capture-status": ("after join: capturing, end capture 0, after end: not capturing"),
    "cublas-create-in-a-thread-without-a-context": "0",
    "cudnn-create-in-a-thread-without-a-context": "0",
}


@pytest.mark.parametrize("probe_name", EXPECTED_PROBE_RESULTS)
def test_probe_returns_expected_result(probe_name):
    library_path = f"{BUILD}/lib/millpond/emulator:{BUILD}/lib"
    result = run_command(BUILD / "bin/millpond_probe", probe_name, LD_LIBRARY_PATH=library_path)
    assert result.stdout.strip() == EXPECTED_PROBE_RESULTS[probe_name], result.stderr


@pytest.fixture
def check():
    spec = importlib.util.spec_from_file_location("check", ROOT / "bench/gpu/check.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_check_prints_both_results_of_each_difference(check):
    pairs = {
        "same": ("1", "1"),
        "status": ("2", "3"),
        "close-handle-mib": ("2", "8"),
        "distant-handle-mib": ("600", "64"),
    }

    def run_probe(_program, probe_name=None, on_emulator=False):
        return pairs[probe_name][on_emulator] if probe_name else " ".join(pairs)

    part = check.Part(emulated=False)
    part.run = run_probe
    check.run_probes(part)
    assert part.failures == [
        "status: driver '2', emulator '3'",
        "distant-handle-mib: driver '600', emulator '64'",
    ]


@pytest.mark.parametrize("is_deregistered", [False, True])
def test_free_of_buffer_registered_with_nccl_is_a_violation(is_deregistered):
    script = f"""{PRELUDE}
class UniqueId(ctypes.Structure):
    _fields_ = [("data", ctypes.c_char * 128)]
nccl, unique_id = ctypes.CDLL("libnccl.so.2"), UniqueId()
parent, communicator, buffer, handle = c_void_p(), c_void_p(), c_void_p(), c_void_p()
assert nccl.ncclGetUniqueId(byref(unique_id)) == 0
assert nccl.ncclCommInitRank(byref(parent), 1, unique_id, 0) == 0
assert nccl.ncclCommSplit(parent, 0, 0, byref(communicator), None) == 0
assert runtime.cudaMalloc(byref(buffer), c_uint64(4096)) == 0
assert nccl.ncclCommRegister(communicator, buffer, c_uint64(4096), byref(handle)) == 0
assert not {is_deregistered} or nccl.ncclCommDeregister(communicator, handle) == 0
runtime.cudaFree(buffer)
"""
    result = run_command(*EMULATE, sys.executable, "-c", script)
    assert "Traceback" not in result.stderr
    assert ("is unmapped while in use" in result.stderr) != is_deregistered


@pytest.mark.parametrize(
    ("test_filter", "expected_failures"),
    [
        ("AnyDeviceDriverTest.*", []),
        ("Missing*", ["--gtest_filter=Missing* selects no test in bin/millpond_tests"]),
    ],
)
def test_check_fails_if_filter_selects_no_test(check, test_filter, expected_failures):
    check.BUNDLE_DIRECTORY = BUILD
    check.DEVICE_TEST_FILTER = test_filter
    part = check.Part(emulated=True)
    check.run_device_tests(part)
    assert part.failures == expected_failures


def test_check_waits_for_device_lock(check, tmp_path, monkeypatch):
    monkeypatch.setattr(check.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, check.__file__, "--emulated", "--out", tmp_path, "pytorch"]
    with check.lock_device():
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert "Waiting for another check" in process.stdout.readline()
        assert not (tmp_path / "pytorch.json").exists()
    assert process.communicate(timeout=60)[0].startswith("pytorch: passed")
