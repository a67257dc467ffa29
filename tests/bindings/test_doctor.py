"""millpond doctor on logs. Those in logs/ are synthetic, with the frameworks' real messages."""

import bz2
import gzip
import json
import lzma
import random
import re
import subprocess
import zlib
from pathlib import Path

import pytest
from doctor_helpers import LOGS, MILLPOND, diagnose_log, get_cause_ids, read_log, run_doctor
from programs import ROOT, run

ASSERTION_LOG = (LOGS / "embedding_index_is_out_of_range.log").read_text()

# The expected first cause, whether it is GPU memory, and a substring of its evidence or advice.
CASES = {
    "pool_preallocated": ("pool-took-the-card", True, "TF_FORCE_GPU_ALLOW_GROWTH"),
    "fraction_too_high": ("fraction-too-high", True, "fraction = 0.9"),
    "notebook_uses_memory": ("others-hold-memory", True, "About 14.00 GiB"),
    "device_full_at_startup": ("others-hold-memory", True, "freeMemory: 412.50MiB"),
    "batch_is_too_large": ("job-too-large", True, "free memory by 1.50 GiB"),
    "batch_is_too_large_in_keras": ("job-too-large", True, "batch_size in fit"),
    "batch_is_too_large_in_jax": ("job-too-large", True, "XLA_PYTHON_CLIENT_MEM_FRACTION"),
    "batch_is_too_large_in_mxnet": ("job-too-large", True, "waitall"),
    "batch_is_too_large_in_caffe": ("job-too-large", True, "iter_size"),
    "batch_is_too_large_in_darknet": ("job-too-large", True, "Raise subdivisions"),
    "cache_fragmented": ("fragmentation", True, "5.80 GiB is cached"),
    "process_limit_reached": ("cap-too-low", True, "The limit is 8.00 GiB"),
    "request_exceeds_device": ("request-beyond-card", True, "931.32 GiB of 16.00 GiB"),
    "cudnn_out_of_memory_mid_run": ("library-starved", True, "workspaces"),
    "handle_fails_for_no_stated_cause": ("pool-took-the-card", True, "line 1: "),
    "handle_fails_with_memory_free": ("cudnn-version", False, "6442450944 bytes free"),
    "loading_exhausts_host_memory": ("host-memory", False, "exceeds 10%"),
    "host_allocator_fails": ("host-memory", False, "allocator cpu"),
    "loader_worker_dies": ("worker-died", False, "spawn"),
    "loader_lacks_shared_memory": ("shared-memory", False, "--shm-size"),
    "worker_is_forked": ("forked-after-cuda", False, "spawn"),
    "embedding_index_is_out_of_range": ("index-out-of-range", False, "smaller batch will not"),
    "label_is_reported_after_the_traceback": ("label-out-of-range", False, "t < n_classes"),
    "cublas_fails_with_no_assertion_shown": ("index-out-of-range", False, "CUDA_LAUNCH_BLOCKING"),
    "layer_shape_mismatch": ("shape-mismatch", False, "8x32768"),
    "ranks_share_one_device": ("wrong-device", False, "set_device"),
    "replica_fails_to_start": ("wrong-device", False, "replica 1"),
    "kernel_is_faulty": ("faulty-kernel", False, "ILLEGAL_INSTRUCTION"),
    "cudnn_version_mismatch": ("cudnn-version", False, "8.0.5"),
    "cuda_differs_from_the_build": ("mixed-libraries", False, "clean environment"),
    "undefined_cuda_symbol": ("mixed-libraries", False, "nvJitLink"),
    "cudnn_is_missing": ("missing-library", False, "libcudnn.so.8"),
    "driver_version_is_unreadable": ("broken-driver", False, "retrieving driver version"),
    "driver_is_too_old": ("old-driver", False, "Update the driver"),
    "capability_is_too_low": ("old-card", False, "capability: 2.1"),
    "build_architecture_mismatch": ("built-for-other-card", False, "ARCH in the Makefile"),
    "cuda_error_without_status": ("built-for-other-card", False, "line 2: cuda error"),
    "headers_incompatible": ("wrong-headers", False, "cudnnGetErrorString"),
    "watchdog_timeout": ("watchdog", False, "TdrDelay"),
    "launch_fails_on_windows": ("watchdog", False, "C:\\Users\\me\\new"),
    "gpu_off_the_bus": ("hardware", False, "Xid"),
}


@pytest.mark.parametrize("name", CASES)
def test_log_ranks_expected_cause_first(name):
    cause, is_gpu_memory, expected_text = CASES[name]
    first = json.loads(run_doctor(LOGS / f"{name}.log", "--json"))["findings"][0]
    assert (first["id"], first["is_gpu_memory"]) == (cause, is_gpu_memory)
    assert expected_text in " ".join([*first["evidence"], first["advice"]])
    for quote in first["evidence"]:
        number, text = re.fullmatch(r"line (\d+): (.*)", quote).groups()
        assert text.strip(".") in read_log(name).split("\n")[int(number) - 1]


def test_benign_warnings_produce_no_findings():
    assert diagnose_log(read_log("clean"), status=0)["findings"] == []
    assert "No findings" in run_doctor(LOGS / "clean.log", status=0)


def test_benign_warnings_do_not_hide_later_failure():
    assert get_cause_ids(diagnose_log(read_log("clean") + ASSERTION_LOG)) == ["index-out-of-range"]


def test_non_gpu_error_is_a_note_and_not_a_finding():
    report = diagnose_log("ok\nTraceback (most recent call last):\nKeyError: 'a'\n", status=0)
    assert "line 2" in report["notes"][0]


def test_secondary_errors_are_listed_separately():
    report = diagnose_log(read_log("cudnn_version_mismatch"))
    assert get_cause_ids(report) == ["cudnn-version"]
    assert ["convolution algorithm" in line for line in report["secondary_errors"]] == [True]


def test_out_of_memory_after_sticky_error_is_not_the_cause():
    assert not any(
        f["is_gpu_memory"] for f in diagnose_log(read_log("kernel_is_faulty"))["findings"]
    )


def test_sticky_error_after_out_of_memory_is_not_the_cause():
    log = read_log("batch_is_too_large") + "CUDA error: an illegal memory access was encountered\n"
    assert get_cause_ids(diagnose_log(log)) == ["job-too-large", "memory-retained"]


def test_fatal_failure_is_diagnosed_instead_of_recovered_one():
    report = diagnose_log(
        read_log("batch_is_too_large") + "step 1, loss: 0.5\n" * 3 + ASSERTION_LOG
    )
    assert get_cause_ids(report) == ["index-out-of-range"]
    assert "CUDA out of memory" in report["notes"][0]


def test_tensorflow_import_warning_does_not_hide_pytorch_failure():
    import_warning = read_log("cudnn_is_missing").splitlines(keepends=True)[0]
    assert get_cause_ids(diagnose_log(import_warning)) == ["missing-library"]
    assert get_cause_ids(diagnose_log(import_warning + read_log("batch_is_too_large"))) == [
        "job-too-large",
        "memory-retained",
    ]


def test_retried_allocation_is_a_failure_only_without_later_progress():
    retry = "failed to allocate 3.00G (3221225472 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY\n"
    assert diagnose_log(retry * 9)["findings"][0]["is_gpu_memory"]
    assert get_cause_ids(diagnose_log(retry * 9 + "step 1, loss: 0.5\n", status=0)) == []


def test_ambiguous_status_at_first_step_ranks_installation_first():
    at_start = re.sub(r"step .*\n", "", read_log("cudnn_out_of_memory_mid_run"))
    assert get_cause_ids(diagnose_log(at_start))[0] == "mixed-libraries"


def test_unknown_kernel_assertion_excludes_gpu_memory():
    assertion = "mine.cu:9: scan: block: [0,0,0], thread: [1,0,0] Assertion `n > 0` failed.\n"
    findings = diagnose_log(assertion + read_log("cublas_fails_with_no_assertion_shown"))[
        "findings"
    ]
    assert findings[0]["id"] == "kernel-assertion"
    assert not any(finding["is_gpu_memory"] for finding in findings)


def test_secondary_error_alone_requests_full_log():
    report = diagnose_log("UnknownError: Failed to get convolution algorithm.\n")
    assert {"pool-took-the-card", "cudnn-version"} <= set(get_cause_ids(report))
    assert "standard error" in report["notes"][0]


def test_ambiguous_causes_are_ranked_with_tests():
    findings = diagnose_log(read_log("cublas_fails_with_no_assertion_shown"))["findings"]
    assert {f["is_gpu_memory"] for f in findings} == {True, False}
    assert all(f["test"] and not f["is_settled"] for f in findings)
    text = run_doctor(LOGS / "cublas_fails_with_no_assertion_shown.log")
    assert "probably not the cause" in text
    assert text.count("   Test ") == len(findings)


def test_high_compute_capability_excludes_old_device():
    report = diagnose_log(read_log("pool_preallocated"))
    assert {"name": "Compute capability", "value": "7.5"} in report["facts"]
    assert "old-card" not in get_cause_ids(report)


def test_hardware_is_listed_but_not_first():
    for name in ("cudnn_out_of_memory_mid_run", "watchdog_timeout"):
        assert "hardware" in get_cause_ids(diagnose_log(read_log(name)))[1:]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("MemoryError: std::bad_alloc: out_of_memory: RMM failure at:pool.hpp:9", "job-too-large"),
        ("MemoryError: std::bad_alloc", "host-memory"),
        ("OutOfMemoryError: out of memory to allocate 4096 bytes (total 9 bytes)", "job-too-large"),
        ("torch.OutOfMemoryError: Allocation on device", "job-too-large"),
        ("CUDA out of memory. Tried to allocate more than 1EB memory.", "request-beyond-card"),
        ("BFCArena Failed to allocate memory for requested buffer of size 512", "job-too-large"),
        ("ValueError: No available memory for the cache blocks.", "job-too-large"),
        ("OutOfResources: out of resource: shared memory, Required: 70000", "bad-argument"),
    ],
)
def test_allocator_message_ranks_expected_cause_first(line, cause):
    assert get_cause_ids(diagnose_log(line + "\n"))[0] == cause


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("    return data.pin_memory(device)\n           ^^^^\n", "pinned-memory"),
        ("    batch = data.pin_memory().cuda()\n", "job-too-large"),
        ("    data.pin_memory()\n" + "unrelated\n" * 5, "job-too-large"),
    ],
)
def test_out_of_memory_in_pinning_call_is_pinned_memory(source, cause):
    report = diagnose_log(source + "RuntimeError: CUDA error: out of memory\n")
    assert get_cause_ids(report)[0] == cause


@pytest.mark.parametrize(
    ("requested", "free", "limit", "cause"),
    [
        ("3.00 GiB", "1.00 GiB", "17179869184.00 GiB", "job-too-large"),
        ("30.00 GiB", "1.00 GiB", "17179869184.00 GiB", "request-beyond-card"),
        ("1.00 GiB", "9.00 GiB", "17179869184.00 GiB", "host-memory"),
        ("1.00 GiB", "9.00 GiB", "6.50 GiB", "cap-too-low"),
    ],
)
def test_async_backend_sizes_determine_cause(requested, free, limit, cause):
    log = f"""Allocation on device 0 would exceed allowed memory. (out of memory)
Currently allocated     : 6.00 GiB
Requested               : {requested}
Device limit            : 16.00 GiB
Free (according to CUDA): {free}
PyTorch limit (set by user-supplied memory fraction)
                        : {limit}
"""
    assert get_cause_ids(diagnose_log(log))[0] == cause


@pytest.mark.parametrize(("cached_mib", "is_listed"), [(300, True), (30, False)])
def test_fragmentation_is_listed_if_cache_covers_shortfall(cached_mib, is_listed):
    report = diagnose_log(
        "CUDA out of memory. Tried to allocate 400.00 MiB. GPU 0 has a total capacity of "
        "24.00 GiB of which 200.00 MiB is free. Of the allocated memory 23.00 GiB is allocated by "
        f"PyTorch, and {cached_mib}.00 MiB is reserved by PyTorch but unallocated.\n"
    )
    assert get_cause_ids(report) == [
        "job-too-large",
        *["fragmentation"] * is_listed,
        "memory-retained",
    ]


def test_successful_retry_is_a_note_and_failed_retry_is_a_finding():
    failure = "allocating 900.00 MiB on device 0: cudaMalloc failed: out of memory\n"
    retry = "allocation failed, retrying without pipeline parallelism\n"
    report = diagnose_log(failure + retry + "server is listening\n", status=0)
    assert "line 1" in report["notes"][0]
    for ending in ("", failure + "exiting\n"):
        assert get_cause_ids(diagnose_log(failure + retry + ending))[0] == "job-too-large"


def test_served_requests_count_as_progress():
    requests = 'INFO: "POST /v1/completions HTTP/1.1" 200 OK\n' * 2
    report = diagnose_log(read_log("batch_is_too_large") + requests + ASSERTION_LOG)
    assert get_cause_ids(report) == ["index-out-of-range"]


def make_notebook(source, output, **layout):
    cell = {
        "cell_type": "code",
        "outputs": [{"output_type": "error", "traceback": output.splitlines()}],
        "source": source.splitlines(keepends=True),
    }
    return json.dumps({"cells": [cell, cell], "nbformat": 4}, **layout)


def add_colors(text):
    return re.sub(r"\w+", lambda word: f"\x1b[1;31m{word[0]}\x1b[0m", text)


ENCODINGS = {
    "colors": add_colors,
    "web page": lambda text: text.replace(" ", "\xa0"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "progress bars": lambda text: text.replace("\n", "\n 10%|█ |\r 20%|██|\r"),
    "prefixes": lambda text: text.replace("\n", "\n[rank3]: 2024-03-02T09:14:07Z "),
    "invalid bytes": lambda text: text.encode().replace(b"\n", b"\xff\x01\n\xc3"),
    "nuls": lambda text: "\0" * 5000 + text.replace(" ", " \0"),
    "utf-8 with bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: ("Привет 😀" + text).encode("utf-16"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 without bom": lambda text: text.encode("utf-16-le"),
    "no last newline": str.rstrip,
    "json lines": lambda text: "\n".join(
        json.dumps({"log": line}).replace("<", "\\u003c") for line in text.splitlines(True)
    ),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_log_encoding_does_not_change_diagnosis(encoding):
    (finding,) = diagnose_log(ENCODINGS[encoding](ASSERTION_LOG))["findings"]
    assert finding["id"] == "index-out-of-range"
    assert finding["evidence"][0].startswith("line 2: ")
    assert "`srcIndex < srcSelectDimSize` failed" in finding["evidence"][0]


@pytest.mark.parametrize("indent", [None, 1])
def test_notebook_outputs_are_read_and_source_is_ignored(indent):
    code = 'x = a["k"], [1]\nprint("CUDA out of memory")\n'
    failed = make_notebook(code, add_colors(ASSERTION_LOG), indent=indent)
    assert get_cause_ids(diagnose_log(failed)) == ["index-out-of-range"]
    assert get_cause_ids(diagnose_log(make_notebook(code, "done", indent=indent), status=0)) == []


def test_message_is_found_across_chunk_boundaries():
    benign = read_log("clean").splitlines()[6]
    for boundary in (32 << 10, 256 << 10):
        for offset in range(boundary - 1000, boundary + 50, 37):
            padding = "x" * offset
            report = diagnose_log(
                padding + read_log("batch_is_too_large").splitlines()[-1] + padding
            )
            assert "free memory by 1.50 GiB" in report["findings"][0]["advice"]
            assert get_cause_ids(diagnose_log(padding + benign + padding, status=0)) == []


@pytest.mark.parametrize(
    "compress",
    [gzip.compress, bz2.compress, lzma.compress, zlib.compress, lambda text: bytes(len(text))],
)
def test_compressed_or_binary_input_is_rejected(compress):
    assert "compressed" in run_doctor("-", log=compress(read_log("clean").encode()), status=2)


def test_random_bytes_are_rejected():
    assert "binary" in run_doctor("-", log=random.Random(1).randbytes(1 << 20), status=2)


def test_unreadable_input_is_rejected(tmp_path):
    assert "No such file" in run_doctor(tmp_path / "absent.log", status=2)
    assert "Is a directory" in run_doctor(tmp_path, status=2)
    assert "2>&1" in run_doctor("-", status=0)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_evidence_strips_terminal_escapes(tmp_path, flags):
    escapes = "\x1b]0;title\x07\x1b[2J\x1bc\x9b2J\u202e\x7f\x0e".encode() + b"\x9b"
    log = tmp_path / "\x1b[2J.log"
    log.write_bytes(escapes + b" CUDA out of memory " + escapes)
    output = run_doctor(log, *flags)
    assert "CUDA out of memory" in output
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]|\\u001b", output)


@pytest.mark.parametrize(
    "filler",
    [
        "step 7, loss: 0.25\n",
        "RuntimeError: CUDNN_STATUS_EXECUTION_FAILED\n",
        "one very long line ",
    ],
)
def test_memory_use_is_independent_of_log_size(filler):
    child = subprocess.Popen(
        [MILLPOND, "doctor", "-", "--json"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    block = (filler * ((1 << 20) // len(filler))).encode()
    for _ in range(200):
        child.stdin.write(block)
    status = Path(f"/proc/{child.pid}/status").read_text()
    output, _ = child.communicate(ASSERTION_LOG.encode())
    assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) < 100 << 10
    assert get_cause_ids(json.loads(output)) == ["index-out-of-range"]


def test_slow_pipeline_is_read_without_log_argument():
    script = '(sleep 2.5; cat "$1") | "$0" doctor; exit $?'
    output = run("bash", "-c", script, MILLPOND, LOGS / "batch_is_too_large.log", status=1)
    assert "too large for device memory" in output


def test_idle_inherited_pipe_falls_back_to_machine_check():
    with subprocess.Popen(
        [MILLPOND, "doctor", "--json"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.wait(timeout=120)
        assert json.load(child.stdout)["facts"][0]["name"] == "Driver"


def test_manual_lists_every_cause():
    table = re.findall(r'\.id = "(.*)"', (ROOT / "allocator/base/causes.cc").read_text())
    manual = (ROOT / "docs/troubleshooting.md").read_text()
    assert len(table) > 30
    assert [cause for cause in table if f"`{cause}`" not in manual] == []


def test_carriage_returns_do_not_hide_secondary_errors():
    log = read_log("cudnn_version_mismatch")
    assert (
        len(diagnose_log(log.replace("\n", "\r"))["secondary_errors"])
        == len(diagnose_log(log)["secondary_errors"])
        > 0
    )
