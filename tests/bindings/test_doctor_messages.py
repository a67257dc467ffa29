"""millpond doctor on Millpond's own error messages, both current and from release 0.2.0.

logs/release-0.2.0 holds the output of provoke_error.cc, linked against that release.
"""

import re

import pytest
from doctor_helpers import (
    build_library,
    diagnose_log,
    get_cause_ids,
    make_emulator_command,
    read_log,
)
from programs import BUILD, run

PROVOKE_ERROR = BUILD / "bin/millpond_provoke_error"

# Each maps a scenario to the expected cause id.
OUT_OF_MEMORY_CASES = {
    "job_too_large": "job-too-large",
    "request_exceeds_device": "request-beyond-card",
    "limit": "cap-too-low",
    "pinned_limit": "pinned-memory",
    "pinned_host": "pinned-memory",
    "other_processes": "others-hold-memory",
    "graphs": "held-by-graphs",
    "capture": "out-of-reach-in-capture",
    "fragmented_segments": "fragmentation",
    "fragmented_pages": "job-too-large",
    "library_out_of_memory": "library-starved",
    "library_not_repeatable": "library-starved",
    "library_with_free_memory": "mixed-libraries",
}
CASES = OUT_OF_MEMORY_CASES | {
    "library_execution_failure": "index-out-of-range",
    "library_bad_argument": "bad-argument",
    "library_version": "cudnn-version",
    "invalid_device": "wrong-device",
    "fork": "forked-after-cuda",
    "driver_corrupt": "no-driver",
    "driver_too_old": "old-driver",
    "driver_init_failure": "broken-driver",
    "driver_context_out_of_memory": "others-hold-memory",
    "cudnn_corrupt": "missing-library",
    "cudnn_missing_symbol": "missing-library",
    "cudnn_too_old": "cudnn-version",
}


def make_driver_source(failing_call, status):
    return f"""#include <string.h>
        static int succeed() {{ return 0; }}
        static int fail() {{ return {status}; }}
        static int get_count(int* count) {{ *count = 1; return 0; }}
        static int get_name(int status, const char** name) {{ *name = "an error"; return 0; }}
        int cuGetProcAddress_v2(const char* name, void** function) {{
          *function = !strcmp(name, "{failing_call}") ? (void*)fail
              : !strcmp(name, "cuDeviceGetCount") ? (void*)get_count
              : !strcmp(name, "cuGetErrorName") ? (void*)get_name : (void*)succeed;
          return 0;
        }}"""


# The C source of the library that each scenario loads. None is a truncated file.
STUB_SOURCES = {
    "driver_corrupt": None,
    "driver_too_old": "int cuInit() { return 0; }",
    "driver_init_failure": make_driver_source("cuInit", 999),
    "driver_context_out_of_memory": make_driver_source("cuDevicePrimaryCtxRetain", 2),
    "cudnn_corrupt": None,
    "cudnn_missing_symbol": "long cudnnGetVersion() { return 91900; }",
    "cudnn_too_old": "long cudnnGetVersion() { return 8907; }",
}


def provoke_error(scenario, directory):
    if scenario not in STUB_SOURCES:
        return run(*make_emulator_command(), PROVOKE_ERROR, scenario)
    is_driver = scenario.startswith("driver_")
    path = directory / ("libcuda.so.1" if is_driver else "stub.so")
    if STUB_SOURCES[scenario] is None:
        path.write_text("truncated")
    else:
        build_library(path, STUB_SOURCES[scenario])
    if is_driver:
        return run(PROVOKE_ERROR, "create_pool", LD_LIBRARY_PATH=str(directory))
    return run(*make_emulator_command(), PROVOKE_ERROR, "load_cudnn", MILLPOND_CUDNN=str(path))


@pytest.mark.parametrize("scenario", CASES)
def test_current_message_ranks_expected_cause_first(tmp_path, scenario):
    report = diagnose_log(provoke_error(scenario, tmp_path))
    assert get_cause_ids(report)[0] == CASES[scenario]


@pytest.mark.parametrize("scenario", CASES)
def test_release_0_2_0_message_ranks_expected_cause_first(scenario):
    report = diagnose_log(read_log(f"release-0.2.0/{scenario}"))
    assert get_cause_ids(report)[0] == CASES[scenario]


def test_free_memory_in_library_error_excludes_gpu_memory_causes(tmp_path):
    scenario = "library_execution_failure"
    for log in (provoke_error(scenario, tmp_path), read_log(f"release-0.2.0/{scenario}")):
        assert not any(finding["is_gpu_memory"] for finding in diagnose_log(log)["findings"])


@pytest.mark.parametrize("scenario", OUT_OF_MEMORY_CASES)
def test_out_of_memory_diagnosis_depends_on_tag_and_not_on_advice(tmp_path, scenario):
    message = provoke_error(scenario, tmp_path)
    reworded, count = re.subn(r"(\[millpond:[a-z-]+\]).*", r"\1 Reworded.", message, flags=re.S)
    assert count == 1
    report = diagnose_log(reworded)
    assert get_cause_ids(report) == [CASES[scenario]]
    assert report["secondary_errors"] == []


def test_pytorch_error_and_enclosed_message_count_as_one_failure(tmp_path):
    header = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
    report = diagnose_log(header + provoke_error("limit", tmp_path))
    assert get_cause_ids(report) == ["cap-too-low"]
    assert report["secondary_errors"] == []


@pytest.mark.parametrize("cause", sorted({CASES[scenario] for scenario in STUB_SOURCES}))
def test_tag_alone_identifies_cause(cause):
    assert get_cause_ids(diagnose_log(f"Reworded. [millpond:{cause}]\n"))[0] == cause
