"""CUDA graphs, their pools, MemPool and torch.compile."""

import ctypes
import time

import millpond
import pytest
import torch

MiB = 2**20


def allocate_tensor(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def test_graph_memory_is_not_reused_until_graph_is_destroyed(executes_kernels):
    source = torch.ones(16 * MiB, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scratch = source.clone()
        address, result = scratch.data_ptr(), scratch * 2
        del scratch
    torch.cuda.empty_cache()
    others = [torch.zeros_like(source) for _ in range(4)]
    assert address not in [other.data_ptr() for other in others]
    graph.replay()
    assert not executes_kernels or (result.sum() == 32 * MiB and not any(o.any() for o in others))
    del graph, result, others, source
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 64 * MiB


def test_graphs_in_one_pool_reuse_temporary_blocks():
    graphs, addresses = [torch.cuda.CUDAGraph() for _ in range(3)], []
    handle = torch.cuda.graph_pool_handle()
    for graph in graphs:
        with torch.cuda.graph(graph, pool=handle):
            addresses.append(allocate_tensor(64 * MiB).zero_().data_ptr())
    del graphs[:2], graph
    torch.cuda.empty_cache()
    graphs[0].replay()
    assert len(set(addresses)) == 1
    assert 64 * MiB <= torch.cuda.memory_reserved() < 128 * MiB


def test_block_used_by_forked_stream_is_not_reused_during_capture():
    side, handle = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first, pool=handle):
        shared = allocate_tensor(64 * MiB).zero_()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            shared.add_(1)
        shared.record_stream(side)
        address = shared.data_ptr()
        del shared
        others = [allocate_tensor(64 * MiB) for _ in range(20)]
        assert address not in [other.data_ptr() for other in others]
        torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(second, pool=handle):
        assert allocate_tensor(64 * MiB).zero_().data_ptr() == address


def test_allocator_is_usable_after_failed_capture(run_python, executes_kernels):
    script = """
import torch
torch.ones(1, device="cuda")
try:
    with torch.cuda.stream(torch.cuda.Stream()):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            graph.capture_end()
except RuntimeError:
    torch.empty(2**28, device="cuda")
    torch.cuda.empty_cache()
    print("reserved", torch.cuda.memory_reserved() >> 28)
"""
    # The deliberate violation needs its own emulated device, or it fails the whole test run.
    flags = [] if executes_kernels else ["--emulate", "16GiB"]
    assert "reserved 0" in run_python(script, flags=flags, status=None)


def test_mem_pool_cache_survives_empty_cache_and_is_used_on_oom():
    pool = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(pool):
        address = allocate_tensor(256 * MiB).data_ptr()
        assert pool.use_count() == 2
    torch.cuda.empty_cache()
    assert sum(segment["total_size"] for segment in pool.snapshot()) == 256 * MiB
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(300 * MiB / total)
    assert allocate_tensor(200 * MiB).data_ptr() == address
    del pool
    assert torch.cuda.memory_reserved() < 64 * MiB


def test_mem_pool_allocates_segments_from_custom_allocator():
    driver, segments = ctypes.CDLL("libcuda.so.1"), []

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
    def allocate(size):
        pointer = ctypes.c_void_p()
        driver.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(size))
        segments.append(pointer.value)
        return pointer.value

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def free(pointer):
        segments.remove(pointer)
        driver.cuMemFree_v2(ctypes.c_void_p(pointer))

    addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in (allocate, free))
    pool = torch.cuda.MemPool(torch._C._cuda_customAllocator(*addresses))
    before = torch.cuda.memory_reserved()
    with torch.cuda.use_mem_pool(pool):
        tensor = allocate_tensor(64 * MiB)
    tensor.record_stream(torch.cuda.Stream())
    assert segments == [tensor.data_ptr()] == [segment["address"] for segment in pool.snapshot()]
    assert torch.cuda.memory_reserved() == before + 64 * MiB
    del tensor, pool
    torch.cuda.empty_cache()
    assert (segments, torch.cuda.memory_reserved()) == ([], before)


def test_no_split_pool_reuses_blocks_after_record_stream():
    pool, side, graph = (
        torch.cuda.MemPool(no_split=True),
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )
    for _ in range(20):
        with torch.cuda.use_mem_pool(pool):
            allocate_tensor(64 * MiB).record_stream(side)
        torch.cuda.synchronize()
    assert torch.cuda.memory_reserved() < 192 * MiB
    with torch.cuda.graph(graph), torch.cuda.use_mem_pool(pool):
        side.wait_stream(torch.cuda.current_stream())
        allocate_tensor(MiB).zero_().record_stream(side)
        torch.cuda.current_stream().wait_stream(side)
    torch.cuda.empty_cache()


def test_destroying_mem_pool_after_capture_releases_only_its_memory():
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream(priority=-1)
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            allocate_tensor(MiB).zero_()
        torch.cuda.current_stream().wait_stream(side)
    retained = allocate_tensor(512 * MiB)
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        allocate_tensor(256 * MiB)
    del retained, pool
    assert 480 * MiB < torch.cuda.memory_reserved() < 560 * MiB


@pytest.mark.filterwarnings("ignore")
def test_reduce_overhead_records_a_tree_of_graphs(executes_kernels):
    from torch._dynamo.utils import counters
    from torch._inductor import config, cudagraph_trees

    first = torch.compile(lambda x: (x @ x).relu(), mode="reduce-overhead")
    branches = [
        torch.compile(f, mode="reduce-overhead") for f in (torch.sin, lambda x: x.cos() + 1)
    ]
    square = torch.eye(512, device="cuda")
    with config.patch({"triton.slow_path_cudagraph_asserts": True, "compile_threads": 1}):
        for step in range(12):
            torch.compiler.cudagraph_mark_step_begin()
            if step == 10:
                calls = millpond.default_pool().statistics().memory_calls
            result = branches[step // 4 % 2](first(square))
            expected = square.cos() + 1 if step // 4 % 2 else square.sin()
            assert not executes_kernels or torch.allclose(result, expected)
    manager = cudagraph_trees.get_container(0).tree_manager
    (root,) = manager.get_roots()
    # The second branch was recorded after its parent's memory had been restored.
    assert (len(root.children), counters["inductor"]["cudagraph_skips"]) == (2, 0)
    assert manager.debug_checkpointing_counter > 0
    assert millpond.default_pool().statistics().memory_calls == calls
    del result, manager, root
    torch._dynamo.reset()


@pytest.mark.parametrize("is_interposed", [True, False])
def test_pausing_pool_routing_does_not_invalidate_capture(
    is_interposed, run_python, executes_kernels
):
    script = f"""
import millpond.torch; millpond.torch.install()
import torch

values = torch.arange(2**22)
source, graph, pool_id = values.cuda(), torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
stream, side_stream = torch.cuda.Stream(), torch.cuda.Stream()
with torch.cuda.stream(stream):
    external = torch.empty_like(source)
external.record_stream(side_stream)
with torch.cuda.graph(graph, pool=pool_id, stream=stream):
    temporary = source.clone()
    result = temporary.clone()
    torch._C._cuda_endAllocateToPool(0, pool_id)
    del temporary, external
    torch._C._cuda_beginAllocateCurrentStreamToPool(0, pool_id)
    torch._C._cuda_releasePool(0, pool_id)  # Beginning the routing incremented the use count.
    result = result.clone()
torch.cuda.empty_cache()
graph.replay()
# The emulator checks a replay's memory accesses, but does not copy its data.
assert result.cpu().equal(values) or {not executes_kernels}
"""
    flags = [] if executes_kernels else ["--emulate", "2GiB"]
    flags += [] if is_interposed else ["--without-millpond"]
    run_python(script, flags=flags, LD_PRELOAD="")


def test_idle_release_keeps_freed_graph_input_mapped(executes_kernels):
    pool, graph = millpond.default_pool(), torch.cuda.CUDAGraph()
    values = torch.arange(8 * MiB)
    source = values.cuda()
    with torch.cuda.graph(graph):
        result = source.clone()
    del source
    reserved_bytes, original_idle_seconds = (
        torch.cuda.memory_reserved(),
        pool.options().idle_seconds,
    )
    pool.set_options(idle_seconds=0.05)
    try:
        end_time = time.monotonic() + 1
        while time.monotonic() < end_time:
            graph.replay()
            torch.cuda.synchronize()
            time.sleep(0.01)
        assert torch.cuda.memory_reserved() == reserved_bytes
        assert not executes_kernels or result.cpu().equal(values)

        # Without the graph, the same option releases the input's memory.
        del graph
        deadline = time.monotonic() + 20
        while torch.cuda.memory_reserved() > reserved_bytes - values.nbytes // 2:
            assert time.monotonic() < deadline, "The cache was not released."
            time.sleep(0.05)
    finally:
        pool.set_options(idle_seconds=original_idle_seconds)
