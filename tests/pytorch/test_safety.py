"""Options, alignment, failures and locking, as a PyTorch program sees them."""

import ctypes
import json
import subprocess
import threading
import time
from pathlib import Path

import millpond
import pytest
import torch
from millpond import _native, _torch_extension, _torch_layer
from millpond._layout import PROGRAM

MiB = 1 << 20


def test_install_and_set_options_share_one_state(run_python):
    script = """
import millpond.torch; millpond.torch.install(limit="2GiB", allow_unrecorded_uses=False)
import torch
pool = millpond.default_pool(0)
assert pool.options().limit == 2**31
pool.set_options(limit="1GiB")
retained = torch.ones(4, device="cuda")
assert (pool.options().limit, pool.options().allow_unrecorded_uses) == (2**30, False)
torch.cuda.set_per_process_memory_fraction(0.001)
assert pool.options().limit < 2**30
torch.cuda.set_per_process_memory_fraction(1.0)
assert pool.options().limit == 2**30
"""
    run_python(script)


def test_tensors_are_aligned_when_another_client_shares_the_pool():
    pool = millpond.default_pool()
    blocks, tensors = [], []
    for size in (1, 256, 700, MiB + 256):
        blocks.append(pool.allocate(size))
        tensors.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    for block in blocks:
        pool.free(block)
    assert [tensor.data_ptr() % 512 for tensor in tensors] == [0] * 4


def test_snapshot_has_the_fatal_failure_with_python_stacks(tmp_path):
    def allocate_activations():
        return torch.empty(64 * MiB, dtype=torch.uint8, device="cuda")

    torch.cuda.memory._record_memory_history()
    activations = allocate_activations()
    pool = millpond.default_pool()
    pool.set_options(oom_snapshot=tmp_path / "oom.json")
    for size in (2**41, 2**40):
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(size, dtype=torch.uint8, device="cuda")
    pool.set_options(oom_snapshot=None)

    snapshot = json.loads((tmp_path / "oom.json").read_text())
    assert snapshot["requested_bytes"] == 2**40
    stacks = {block["address"]: block.get("stack") for block in snapshot["blocks"]}
    assert stacks[activations.data_ptr()].startswith(f"allocate_activations ({__file__}:")
    command = [PROGRAM, "report", tmp_path / "oom.json", "-o", tmp_path / "page.html"]
    subprocess.run(command, check=True, capture_output=True, env={})
    assert "allocate_activations" in (tmp_path / "page.html").read_text()


@pytest.mark.emulated
@pytest.mark.parametrize("is_interposed", [True, False])
def test_library_allocation_failure_raises_out_of_memory_error(is_interposed, run_python):
    script = """
import millpond.torch; millpond.torch.install()
import os, pytest, torch

matrix, images = torch.ones(8, 8, device="cuda"), torch.ones(8, 8, 8, 8, device="cuda")
operations = {"CUBLAS_STATUS": lambda: matrix @ matrix,
              "cuDNN": lambda: torch.nn.functional.conv2d(images, images)}
for library, operation in operations.items():
    filler = []
    for size in (2**26, 2**21):
        with pytest.raises(torch.OutOfMemoryError):
            while True:
                filler.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    with pytest.raises(torch.OutOfMemoryError, match=f"(?s)^CUDA out of memory.*{library}.*Pool:"):
        operation()
    del filler  # The cache still fills the device.
    if library == "cuDNN" and "preload" not in os.environ["LD_PRELOAD"]:
        # Only the interposer sees kernel loading. Without it, the error releases the cache.
        with pytest.raises(torch.OutOfMemoryError):
            operation()
    operation()
with pytest.raises(RuntimeError) as other:
    matrix @ images[0, 0, :3]
assert type(other.value) is RuntimeError
"""
    flags = ["--emulate", "2GiB", *([] if is_interposed else ["--without-millpond"])]
    run_python(script, flags=flags, LD_PRELOAD="", CUBLAS_WORKSPACE_CONFIG=":0:0")


@pytest.mark.emulated
def test_hit_does_not_wait_for_another_threads_device_synchronization(tmp_path):
    source = """
#include "bench/emulator/emulator.h"
#pragma GCC visibility push(default)
extern "C" {
void BlockStream(CUstream stream) { MillpondEmulator()->Launch(stream, {.wait_signal = 7}); }
void UnblockStream() { MillpondEmulator()->SetSignal(7); }
int CountWaiters() { return MillpondEmulator()->CountWaiters(); }
}
"""
    root = Path(__file__).parents[2]
    command = _torch_extension.get_compile_command(_torch_layer.LAYER, tmp_path / "control.so")
    subprocess.run(
        [*command, f"-I{root}", f"-I{root}/allocator/include"], input=source, text=True, check=True
    )
    emulator = ctypes.CDLL(str(tmp_path / "control.so"))
    library = ctypes.CDLL(str(_native.LIBRARY_FILE))
    blocked, capturing, allocating, unattached = (torch.cuda.Stream() for _ in range(4))
    with torch.cuda.stream(allocating):
        torch.empty(1, device="cuda")

    def capture_graph():
        with torch.cuda.stream(capturing):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="relaxed")
            torch.zeros(1, device="cuda")
            graph.capture_end()

    def allocate_cached_blocks():
        for stream in (allocating, unattached):
            with torch.cuda.stream(stream):
                torch.empty(1, device="cuda")

    capture_graph()
    torch.cuda.synchronize()
    emulator.BlockStream(ctypes.c_void_p(blocked.cuda_stream))
    handle = millpond.default_pool()._handle
    threads = [
        threading.Thread(target=library.millpond_await_device, args=[handle]),
        threading.Thread(target=capture_graph),
        threading.Thread(target=allocate_cached_blocks),
    ]
    try:
        threads[0].start()
        while threads[0].is_alive() and emulator.CountWaiters() == 0:
            time.sleep(0.01)
        threads[1].start()
        time.sleep(0.3)  # The capture now waits for the synchronization.
        threads[2].start()
        threads[2].join(timeout=20)
        assert [thread.is_alive() for thread in threads] == [True, True, False]
    finally:
        emulator.UnblockStream()
        for thread in threads:
            thread.join()
