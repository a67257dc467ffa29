"""millpond doctor on the emulator, and on stub libraries that simulate broken installations."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from doctor_helpers import MILLPOND, build_library, make_emulator_command
from programs import BUILD, run

EMULATOR = next(BUILD.glob("lib*/millpond/emulator"))
CHECK_MACHINE = [MILLPOND, "doctor", "--machine", "--json"]

ALLOCATE_AND_RUN = """
import ctypes, subprocess, sys
pointer = ctypes.c_void_p()
size = ctypes.c_size_t(int(sys.argv[1]) << 20)
assert ctypes.CDLL("libcudart.so.13").cudaMalloc(ctypes.byref(pointer), size) == 0
sys.exit(subprocess.call(sys.argv[3:]))
"""


def check_machine(*command_prefix, status=1, **settings):
    return json.loads(run(*command_prefix, *CHECK_MACHINE, status=status, **settings))


def get_facts(report, name):
    return [fact["value"] for fact in report["facts"] if fact["name"] == name]


def get_evidence(report, cause):
    return "\n".join(line for f in report["findings"] if f["id"] == cause for line in f["evidence"])


def build_cudnn_stub(path, minor=19, cuda=13000, create="return 0;"):
    return build_library(
        path,
        f"""#include <stdio.h>
        #include <stdlib.h>
        #include <unistd.h>
        int cudnnGetProperty(int part, int* value) {{
          *value = part == 0 ? 9 : part == 1 ? {minor} : 0;
          return 0;
        }}
        size_t cudnnGetCudartVersion(void) {{ return {cuda}; }}
        int cudnnCreate(void** handle) {{ {create} }}""",
    )


def build_driver_stub(directory, init_body="return 0;", cuda=11040, capability=(8, 6), watchdog=0):
    major, minor = capability
    build_library(
        directory / "libcuda.so.1",
        f"""#include <stdlib.h>
        #include <string.h>
        #include <unistd.h>
        int cuInit(unsigned flags) {{ {init_body} }}
        int cuDriverGetVersion(int* version) {{ *version = {cuda}; return 0; }}
        int cuDeviceGetCount(int* count) {{ *count = 1; return 0; }}
        int cuDeviceGet(int* device, int ordinal) {{ *device = 0; return 0; }}
        int cuDeviceGetName(char* name, int length, int device) {{ strcpy(name, "Old"); return 0; }}
        int cuDeviceGetPCIBusId(char* id, int length, int device) {{ *id = 0; return 0; }}
        int cuDeviceTotalMem_v2(size_t* bytes, int device) {{ *bytes = 1 << 30; return 0; }}
        int cuDeviceGetAttribute(int* value, int which, int device) {{
          *value = which == 75 ? {major} : which == 76 ? {minor} : which == 17 ? {watchdog} : 0;
          return 0;
        }}""",
    )
    return str(directory)


def test_healthy_machine_has_no_findings():
    report = check_machine(*make_emulator_command("--gpus", 2), status=0)
    assert report["findings"] == []
    assert "580.65.06, for CUDA up to 13.0" in get_facts(report, "Driver")[0]
    assert get_facts(report, "GPU 1") == ["Millpond emulator, compute capability 8.0"]
    assert get_facts(report, "Memory") == ["8.00 GiB total, 8.00 GiB free"] * 2
    assert get_facts(report, "Virtual memory") == ["supported"] * 2
    assert get_facts(report, "Watchdog") == ["off"] * 2
    assert get_facts(report, "cuDNN")[0].startswith(f"9.19.0 for CUDA 13.0, {EMULATOR.resolve()}")
    assert [handle.split()[0] for handle in get_facts(report, "Test handle")] == ["created"] * 2


def test_missing_virtual_memory_is_a_fact_and_not_a_finding():
    report = check_machine(*make_emulator_command("--no-virtual-memory"), status=0)
    assert "cuMemAlloc segments" in get_facts(report, "Virtual memory")[0]


@pytest.mark.parametrize(("mebibytes", "size"), [(7168, "7.00 GiB"), (8192, "8.00 GiB")])
def test_notebook_using_most_memory_is_reported(mebibytes, size):
    report = check_machine(
        *make_emulator_command(), sys.executable, "-c", ALLOCATE_AND_RUN, mebibytes, "ipykernel"
    )
    assert report["findings"][0]["is_gpu_memory"]
    assert f"a notebook) uses {size}" in get_evidence(report, "others-hold-memory")


def test_small_other_process_is_listed_without_finding():
    report = check_machine(
        *make_emulator_command(), sys.executable, "-c", ALLOCATE_AND_RUN, 512, "desktop", status=0
    )
    assert get_facts(report, "Other processes")[0].endswith("uses 512.00 MiB")


@pytest.mark.skipif(
    b"libcuda.so.1" in Path("/etc/ld.so.cache").read_bytes(), reason="There is a driver"
)
def test_missing_driver_is_reported_and_libraries_are_listed(tmp_path):
    build_cudnn_stub(tmp_path / "libcudnn.so.9", minor=3)
    report = check_machine(LD_LIBRARY_PATH=str(tmp_path))
    assert report["findings"][0]["id"] == "no-driver"
    assert get_facts(report, "cuDNN")[0].startswith("9.3.0 for CUDA 13.0")


@pytest.mark.parametrize(
    ("init_body", "cause", "expected_text"),
    [
        ("return 34;", "broken-driver", "the toolkit's stub"),
        ("return 803;", "broken-driver", "(803)"),
        ("return 100;", "no-device", 'CUDA_VISIBLE_DEVICES is "-1"'),
        ("abort();", "broken-driver", "cuInit crashed"),
        ("pause();", "broken-driver", "cuInit did not return within 2 s"),
    ],
)
def test_driver_init_failure_is_diagnosed(tmp_path, init_body, cause, expected_text):
    settings = {
        "LD_LIBRARY_PATH": build_driver_stub(tmp_path, init_body),
        "CUDA_VISIBLE_DEVICES": "-1",
    }
    report = json.loads(run(*CHECK_MACHINE, "--timeout", 2, status=1, **settings))
    assert report["findings"][0]["id"] == cause
    assert expected_text in get_evidence(report, cause)


def test_old_driver_still_reports_device_properties(tmp_path):
    report = check_machine(LD_LIBRARY_PATH=build_driver_stub(tmp_path, watchdog=1))
    assert "CUDA up to 11.4" in get_evidence(report, "old-driver")
    assert get_facts(report, "Watchdog")[0].startswith("on")


@pytest.mark.parametrize(
    ("capability", "cuda", "cause", "expected_text"),
    [((6, 1), 12080, "old-card", "needs 7.5"), ((12, 0), 12010, "built-for-other-card", "12.8")],
)
def test_library_incompatible_with_device_is_reported(
    tmp_path, capability, cuda, cause, expected_text
):
    build_cudnn_stub(tmp_path / "libcudnn.so.9", cuda=cuda)
    report = check_machine(
        LD_LIBRARY_PATH=build_driver_stub(tmp_path, cuda=13000, capability=capability)
    )
    assert expected_text in get_evidence(report, cause)


@pytest.mark.parametrize(
    ("settings", "cause", "expected_text"),
    [
        ({"cuda": 14000}, "old-driver", "for CUDA 14.0"),
        ({"create": "return 1002;"}, "mixed-libraries", "SUBLIBRARY_VERSION_MISMATCH"),
        ({"create": "return 4000;"}, "missing-library", "8.00 GiB free"),
        ({"create": 'fputs("no ops", stderr); abort();'}, "missing-library", "printing: no ops"),
        ({"create": "pause();"}, "missing-library", "cudnnCreate did not return"),
    ],
)
def test_cudnn_failure_is_reported_without_crashing(tmp_path, settings, cause, expected_text):
    cudnn_path = str(build_cudnn_stub(tmp_path / "libcudnn.so.9", **settings))
    report = json.loads(
        run(
            *make_emulator_command(),
            *CHECK_MACHINE,
            "--timeout",
            2,
            status=1,
            MILLPOND_CUDNN=cudnn_path,
        )
    )
    assert expected_text in get_evidence(report, cause)
    assert not any(finding["is_gpu_memory"] for finding in report["findings"])


@pytest.mark.parametrize("corrupt_file", ["libcudnn.so.9", "libcudnn_ops.so.9"])
def test_corrupt_library_is_named(tmp_path, corrupt_file):
    build_cudnn_stub(tmp_path / "libcudnn.so.9")
    (tmp_path / corrupt_file).write_text("truncated")
    report = check_machine(LD_LIBRARY_PATH=str(tmp_path))
    assert f"{corrupt_file}: file too short" in get_evidence(report, "missing-library")


def test_library_path_copy_shadowing_pip_or_conda_is_reported(tmp_path):
    build_cudnn_stub(tmp_path / "old/libcudnn.so.9", minor=1)
    build_cudnn_stub(tmp_path / "site/nvidia/cudnn/lib/libcudnn.so.9", minor=8)
    build_cudnn_stub(tmp_path / "conda/lib/libcudnn.so.9", minor=5)
    settings = {"PYTHONPATH": str(tmp_path / "site"), "CONDA_PREFIX": str(tmp_path / "conda")}
    conflicts = get_evidence(
        check_machine(LD_LIBRARY_PATH=f"{tmp_path}/old:{EMULATOR}", **settings), "mixed-libraries"
    )
    for expected_text in ("9.1.0", "(LD_LIBRARY_PATH)", "9.8.0", "(pip)", "9.5.0", "(conda)"):
        assert expected_text in conflicts


def test_links_and_equal_versions_do_not_conflict(tmp_path):
    build_cudnn_stub(tmp_path / "libcudnn.so.9.19.0")
    (tmp_path / "libcudnn.so.9").symlink_to("libcudnn.so.9.19.0")
    output = subprocess.run(
        CHECK_MACHINE,
        env={"LD_LIBRARY_PATH": f"{EMULATOR}:{tmp_path}", "PATH": ""},
        capture_output=True,
        check=True,
    ).stdout
    assert sum(str(tmp_path) in copy for copy in get_facts(json.loads(output), "cuDNN")) == 1


def test_closed_standard_input_falls_back_to_machine_check():
    assert "No findings" in run(*make_emulator_command(), "bash", "-c", '"$0" doctor <&-', MILLPOND)
