"""Times the paths that other libraries use. Run it under `millpond run`, and --without-millpond.

Prints microseconds per call, the minimum of several passes.
"""

import ctypes
import functools
import importlib.util
import json
import pickle
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from unittest import mock

import torch

SIZES = {"4KiB": 4 << 10, "64MiB": 64 << 20}
RANGE_START_ADDR = 11


def allocate(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def time_call(call: Callable[[], object], call_count: int = 200) -> float:
    durations = []
    for _ in range(30):
        start = time.perf_counter()
        for _ in range(call_count):
            call()
        durations.append(time.perf_counter() - start)
    return round(min(durations) / call_count * 1e6, 2)


def time_allocations(name: str) -> dict[str, float]:
    return {
        f"{name}, {label}": time_call(functools.partial(allocate, size))
        for label, size in SIZES.items()
    }


def time_range_query() -> float:
    tensors = [allocate(4096) for _ in range(10_000)]
    address, base = ctypes.c_uint64(tensors[5000].data_ptr() + 8), ctypes.c_uint64()
    query = ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute
    return time_call(functools.partial(query, ctypes.byref(base), RANGE_START_ADDR, address))


def receive_tensors(connection: Connection) -> None:
    allocate(1)
    while message := connection.recv_bytes():
        start = time.process_time()
        pickle.loads(message)
        connection.send(time.process_time() - start)


def time_imports() -> dict[str, float]:
    """Returns the CPU time of both processes to open and close one tensor of a list."""
    context = torch.multiprocessing.get_context("spawn")
    connection, worker_connection = context.Pipe()
    worker = context.Process(target=receive_tensors, args=(worker_connection,))
    worker.start()
    results = {}
    for label, size in SIZES.items():
        tensors, durations = [allocate(size) for _ in range(32)], []
        for _ in range(10):
            connection.send(tensors)
            start = time.process_time()
            durations.append(connection.recv() + time.process_time() - start)
        results[f"import, {label}"] = round(min(durations) / len(tensors) * 1e6, 2)
    connection.send_bytes(b"")
    worker.join()
    return results


def main() -> None:
    results = time_allocations("default pool")
    with mock.patch.multiple(
        torch.distributed, is_initialized=lambda: True, get_world_size=lambda: 2
    ):
        pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        results |= time_allocations("MemPool with two ranks")
    green_context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    with torch.cuda.stream(green_context.Stream()):
        results |= time_allocations("green context")
    results["range query"] = time_range_query()
    results |= time_imports()
    with mock.patch.dict(sys.modules, mooncake=mock.Mock(__path__=[])):
        importlib.util.find_spec("mooncake.engine")
    results |= time_allocations("after an RDMA import")
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
