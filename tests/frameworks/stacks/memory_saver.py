"""torch_memory_saver in both of its modes, each in a worker that it configures."""

import contextlib
import multiprocessing
import os

import torch
import torch_memory_saver

GIB = 1 << 30


def pause_and_resume(hook_mode):
    saver = torch_memory_saver.torch_memory_saver
    saver.hook_mode = hook_mode
    with saver.region(enable_cpu_backup=False):
        paused = torch.empty(GIB, dtype=torch.uint8, device="cuda")
    resident = torch.empty(GIB // 8, dtype=torch.uint8, device="cuda")
    free_bytes = torch.cuda.mem_get_info()[0]
    saver.pause()
    assert torch.cuda.mem_get_info()[0] - free_bytes > 0.9 * GIB
    saver.resume()
    paused[-1:].copy_(resident[:1].copy_(torch.tensor([7])))
    assert paused[-1].item() == 7
    print(hook_mode, "mode uses", torch.cuda.get_allocator_backend(), flush=True)
    os._exit(0)  # In its torch mode, the library fails at exit under any allocator.


if __name__ == "__main__":
    for mode, environment in (
        ("preload", torch_memory_saver.configure_subprocess()),
        ("torch", contextlib.nullcontext()),
    ):
        worker = multiprocessing.get_context("spawn").Process(target=pause_and_resume, args=(mode,))
        with environment:
            worker.start()
        worker.join()
        assert worker.exitcode == 0
