"""Unmodified programs under `millpond run`."""

import os
import re
import signal
import subprocess
import sys

import pytest
from programs import BUILD, run

MILLPOND = BUILD / "bin/millpond"
PROGRAM = BUILD / "bin/millpond_unmodified"
EMULATOR = BUILD / "lib/millpond/emulator"


def run_unmodified_test(test, *flags, device_memory="16GiB", **environment):
    command = [MILLPOND, "run", "--emulate", device_memory, "--gpus", 2, *flags, "--", PROGRAM]
    return run(*command, f"--gtest_filter={test}", **environment)


def list_tests():
    listing = run(PROGRAM, "--gtest_list_tests", LD_LIBRARY_PATH=str(EMULATOR))
    for suite, names in re.findall(r"^(\w+\.)\n((?:  .*\n)+)", listing, re.MULTILINE):
        yield from (suite + name for name in names.split() if "DISABLED" not in name)


@pytest.mark.parametrize("flags", [[], ["--no-virtual-memory"], ["--blocking-calls"]], ids=str)
@pytest.mark.parametrize("test", list(list_tests()))
def test_program_allocates_from_pool_without_violations(test, flags):
    if re.search("Communicator|OutlivesReset", test) and "--no-virtual-memory" in flags:
        pytest.skip("Requires virtual memory management.")
    output = run_unmodified_test(test, "--summary", *flags)
    assert "[  PASSED  ] 1 test" in output
    assert re.search(r"\n  millpond_unmodified: [1-9]\d* allocations", output)
    violations = re.findall("Millpond emulator: (.*)", output)
    assert violations == [] or "Errors" in test


def test_first_convolution_succeeds_on_small_device():
    assert "PASSED" in run_unmodified_test("LibraryOomTest.FirstConvolution*", device_memory="2GiB")


def test_all_symbol_lookup_methods_are_interposed():
    assert "millpond_unmodified: 5 allocations" in run_unmodified_test(
        "SymbolLookupTest.*", "--summary"
    )


def test_successful_run_prints_no_message():
    assert "millpond:" not in run_unmodified_test("FrameworkTest.*")


def test_sticky_error_is_reported_once():
    output = run_unmodified_test("StickyErrorTest.*")
    assert output.count("Memory is not the cause") == 1
    assert "CUDA_ERROR_ASSERT" in output


def test_out_of_memory_at_limit_is_reported_once():
    output = run_unmodified_test("LibraryOomTest.HandleCreation*", "--options", "limit=8GiB")
    assert output.count("Out of memory on GPU 0") == 1
    assert "the limit option" in output


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("MallocTest.ManagedMemory*", "128.00 MiB in total, because it uses managed memory"),
        ("MallocAsyncTest.ExportablePool*", "100.00 MiB in total, because it uses a CUmemoryPool"),
        ("LibraryOomTest.Communicator*", "2.00 GiB in total, because it calls cuMemCreate"),
    ],
)
def test_bypass_is_reported_without_summary_flag(test, expected):
    assert f"millpond_unmodified bypassed the pool for {expected}" in run_unmodified_test(test)


def test_framework_with_its_own_pool_is_reported(tmp_path):
    (tmp_path / "tensorflow").symlink_to(PROGRAM)
    command = [MILLPOND, "run", "--emulate", "16GiB", "--", tmp_path / "tensorflow"]
    command.append("--gtest_filter=MallocTest.RangeAndFreeMemory*")
    assert "Set TF_GPU_ALLOCATOR=cuda_malloc_async" in run(*command, TF_GPU_ALLOCATOR="bfc")
    assert "millpond:" not in run(*command, TF_GPU_ALLOCATOR="cuda_malloc")


@pytest.mark.parametrize(
    ("environment", "expected"), [({}, "0"), ({"NCCL_GRAPH_REGISTER": "1"}, "1")]
)
def test_nccl_graph_registration_is_disabled_unless_set(environment, expected):
    assert (
        run(MILLPOND, "run", "--", "printenv", "NCCL_GRAPH_REGISTER", **environment).strip()
        == expected
    )


def test_malloc_goes_to_driver_if_rdma_library_is_loaded(tmp_path):
    library = tmp_path / "libibverbs.so.1"
    run("cc", "-shared", "-x", "c", "/dev/null", "-o", library)
    test = "RegistrationTest.MallocBlock*"
    output = run_unmodified_test(test, "--summary", LD_PRELOAD=str(library))
    assert "103.00 MiB in total, because it runs with an RDMA library" in output
    assert "millpond:" not in run_unmodified_test(test, LD_PRELOAD=str(library))


def test_plain_allocations_can_be_imported_without_millpond():
    emulator_libraries = f"{EMULATOR}/libcuda.so.1:{EMULATOR}/libcudart.so.13"
    flags = ["--plain-allocations", "--summary"]
    output = run_unmodified_test(
        "SharingTest.OtherProcess*", *flags, IMPORTERS_PRELOAD=emulator_libraries
    )
    assert "allocated nothing through Millpond" in output


def test_recorded_trace_replays(tmp_path):
    run_unmodified_test("FrameworkTest.Caffe*", "--trace", tmp_path / "job.csv")
    assert '"peak_live_bytes":1153433600' in run(MILLPOND, "replay", tmp_path / "job.csv", "--json")


def test_existing_environment_variable_is_not_overwritten():
    command = ["sh", "-c", "echo $TF_GPU_ALLOCATOR $XLA_PYTHON_CLIENT_PREALLOCATE"]
    assert run(MILLPOND, "run", "--", *command, TF_GPU_ALLOCATOR="custom") == "custom false\n"


def test_output_status_and_signals_pass_through():
    assert run(MILLPOND, "run", "--summary", "--", "sh", "-c", "echo a; exit 7", status=7) == "a\n"
    with subprocess.Popen([MILLPOND, "run", "--", "sh", "-c", "kill -TERM $$"]) as process:
        assert process.wait() == -signal.SIGTERM


def test_program_without_cuda_does_not_load_interposer():
    script = """
import ctypes
assert not hasattr(ctypes.CDLL(None), "cuMemAlloc_v2")
maps = open("/proc/self/maps").read()
assert "preload" in maps and "interposer" not in maps and "libstdc++" not in maps
"""
    assert run(MILLPOND, "run", "--", sys.executable, "-S", "-c", script) == ""


def test_rtld_next_works_for_other_preloaded_library(tmp_path):
    (tmp_path / "wrapper.c").write_text("""
#define _GNU_SOURCE
#include <dlfcn.h>
int puts(const char* text) {
  int (*next)(const char*) = dlsym(RTLD_NEXT, "puts");
  return next == puts ? -1 : next("intercepted");
}
""")
    (tmp_path / "main.c").write_text('int puts(const char*); int main() { return puts("") < 0; }')
    run("cc", "-shared", "-fPIC", tmp_path / "wrapper.c", "-o", tmp_path / "wrapper.so")
    run("cc", "-fno-builtin", tmp_path / "main.c", "-o", tmp_path / "main")
    preload = {"LD_PRELOAD": os.fspath(tmp_path / "wrapper.so")}
    assert run(MILLPOND, "run", "--", tmp_path / "main", **preload) == "intercepted\n"


def test_nan_timeout_is_rejected():
    command = ["run", "--emulate", "1GiB", "--deadlock-timeout", "nan", "--", "true"]
    assert "needs a number" in run(MILLPOND, *command, status=2)
    assert "needs a number" in run(MILLPOND, "doctor", "--machine", "--timeout", "nan", status=2)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP], ids=str)
@pytest.mark.parametrize("loop_body", ["time.sleep(1)", "pool.statistics()"])
def test_summary_is_printed_before_a_signal_ends_the_process(number, loop_body):
    script = f"""
import millpond, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
pool = millpond.default_pool(0)
pool.allocate(1000)
print("ready", flush=True)
while True: {loop_body}
"""
    command = [MILLPOND, "run", "--emulate=1GiB", "--summary", "--", sys.executable, "-c", script]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(number)
        assert process.communicate(timeout=20)[1].count(b"on GPU 0: 1 allocations") == 1
        assert process.returncode == -number


def test_callers_of_a_shared_runtime_are_routed_separately(tmp_path):
    (tmp_path / "caller.c").write_text("""
int cudaMallocAsync(void**, unsigned long, void*);
int allocate(void) { void* block; return cudaMallocAsync(&block, 1024, 0); }
""")
    paths = [tmp_path / name for name in ("libfirst.so", "libcufft_mock.so", "libsecond.so")]
    for path in paths:
        run("cc", "-shared", "-fPIC", tmp_path / "caller.c", "-o", path)
    script = """
import ctypes, millpond, sys
for path in sys.argv[1:] * 5:
    assert ctypes.CDLL(path).allocate() == 0
print(millpond.default_pool(0).statistics().allocations,
      {name: usage.allocations for name, usage in millpond.clients(0).items()})
"""
    output = run(MILLPOND, "run", "--emulate=1GiB", "--", sys.executable, "-c", script, *paths)
    assert output == "10 {'libfirst': 5, 'libsecond': 5}\n"
