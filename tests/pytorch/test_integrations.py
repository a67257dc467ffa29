"""Features that other libraries rely on: native pools, pointer queries and green contexts."""

import ctypes

import pytest
import torch

MIB = 1 << 20


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


@pytest.fixture
def _two_ranks(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)


@pytest.mark.usefixtures("_two_ranks")
def test_native_graph_pool_restores_checkpoint():
    graph, side_stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        temporary = allocate(8 * MIB).fill_(1)
        temporary.record_stream(side_stream)
        output = temporary + 1
        del temporary
    torch.cuda.synchronize()
    segments = torch.cuda.memory_snapshot(graph.pool())
    assert segments
    assert not any(segment["is_expandable"] for segment in segments)

    state = torch._C._cuda_getCheckpointState(0, graph.pool())
    address, allocated_bytes = output.data_ptr(), torch.cuda.memory_allocated()
    del output
    torch._C._cuda_setCheckpointPoolState(0, state, [], [])
    assert torch.cuda.memory_allocated() == allocated_bytes
    assert torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), {address})
    torch._C._cuda_cudaCachingAllocator_raw_delete(address)
    assert torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), set())


def test_graph_pool_is_native_with_record_stream_reuse():
    torch._C._accelerator_setAllocatorSettings("graph_capture_record_stream_reuse:True")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        addresses = {allocate(8 * MIB).fill_(1).data_ptr() for _ in range(3)}
    torch._C._accelerator_setAllocatorSettings("graph_capture_record_stream_reuse:False")
    assert len(addresses) == 1
    assert not torch.cuda.memory_snapshot(graph.pool())[0]["is_expandable"]


@pytest.mark.idle_device
@pytest.mark.usefixtures("_two_ranks")
def test_destroyed_native_graph_pool_is_released_for_request():
    size = torch.cuda.mem_get_info()[0] * 2 // 3
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        allocate(size)[:8].fill_(1)
    del graph
    assert allocate(size).numel() == size


def test_address_range_of_tensor_is_still_its_page():
    """NCCL and SGLang pair each range with the handle from cuMemRetainAllocationHandle."""
    driver = ctypes.CDLL("libcuda.so.1")
    tensors = [allocate(3 * MIB), allocate(3 * MIB)]
    base, size, handle = ctypes.c_uint64(), ctypes.c_size_t(), ctypes.c_uint64()
    for tensor in tensors:
        address = ctypes.c_uint64(tensor.data_ptr())
        assert driver.cuMemGetAddressRange_v2(ctypes.byref(base), ctypes.byref(size), address) == 0
        assert base.value % (2 * MIB) == size.value % (2 * MIB) == 0
        assert driver.cuMemRetainAllocationHandle(ctypes.byref(handle), address) == 0
        assert driver.cuMemRelease(handle) == 0


@pytest.mark.filterwarnings("ignore:.*set_context.*deprecated")
def test_tensors_are_allocated_in_green_context():
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    stream = context.Stream()
    with torch.cuda.stream(stream):
        tensors = [torch.ones(MIB, device="cuda")]
    stream.synchronize()
    context.set_context()
    tensors.append(tensors[0] + 1)
    context.pop_context()
    assert torch.cuda.memory_allocated() >= 8 * MIB
    tensors.clear()
    torch.cuda.empty_cache()
