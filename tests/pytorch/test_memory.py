"""Allocation, out-of-memory handling and statistics."""

import ctypes
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import millpond
import pytest
import torch

MiB = 2**20


def allocate_tensor(size, **keywords):
    return torch.empty(size, dtype=torch.uint8, **{"device": "cuda"} | keywords)


def set_memory_limit(size):
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(size / total)


def test_allocator_is_usable_after_autotuning_and_out_of_memory():
    assert torch.cuda.get_allocator_backend() == "millpond"
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        images = torch.randn(32, 64, 56, 56, device="cuda")
        torch.nn.Conv2d(64, 64, 3).cuda()(images).sum().backward()
    assert torch.cuda.max_memory_allocated() > 2 * images.nbytes
    oversized_bytes = 5 * torch.cuda.get_device_properties().total_memory // 2
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)^CUDA out of memory\. Tried .* Pool:"):
        allocate_tensor(oversized_bytes)
    assert torch.cuda.memory_stats()["num_ooms"] >= 1
    assert allocate_tensor(MiB).data_ptr() % 512 == 0


def test_convolution_runs_in_a_new_thread():
    images, layer = torch.randn(4, 8, 32, 32, device="cuda"), torch.nn.Conv2d(8, 8, 3).cuda()
    expected_shape = layer(images).shape
    # The first thread creates a cuDNN handle and the second reuses it. Neither has a context.
    for _ in range(2):
        with ThreadPoolExecutor(1) as executor:
            assert executor.submit(layer, images).result().shape == expected_shape


@pytest.mark.parametrize("size", [2**50, 2**62])
def test_oversized_request_raises_out_of_memory_error(size):
    with pytest.raises(torch.OutOfMemoryError):
        allocate_tensor(size)


@pytest.mark.idle_device
def test_statistics_track_allocations_and_frees():
    torch.cuda.reset_accumulated_memory_stats()
    before = torch.cuda.memory_allocated()
    small, large = allocate_tensor(1000), allocate_tensor(64 * MiB)
    stats = torch.cuda.memory_stats()
    assert torch.cuda.memory_allocated() == before + 1024 + 64 * MiB
    assert stats["requested_bytes.small_pool.allocated"] == 1000
    assert stats["allocation.large_pool.allocated"] == 1
    assert torch.accelerator.memory_allocated() == torch.cuda.memory_allocated()
    assert torch.accelerator.memory_reserved() == millpond.default_pool().statistics().held_bytes
    assert "Allocated memory" in torch.cuda.memory_summary()
    del small, large
    assert torch.accelerator.max_memory_allocated() == before + 1024 + 64 * MiB
    assert torch.cuda.memory_reserved() >= 64 * MiB
    free = torch.accelerator.get_memory_info()[0]
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == before
    assert torch.cuda.max_memory_reserved() < 64 * MiB
    assert torch.cuda.mem_get_info()[0] >= free + 64 * MiB


def test_fraction_limits_pool_and_free_pages_are_remapped():
    set_memory_limit(1024 * MiB)
    blocks = [allocate_tensor(64 * MiB) for _ in range(15)]
    del blocks[::2]
    remapped = allocate_tensor(448 * MiB)
    assert torch.cuda.max_memory_reserved() <= 1024 * MiB
    with pytest.raises(torch.OutOfMemoryError, match="limit"):
        allocate_tensor(256 * MiB)
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.get_per_process_memory_fraction() == 1.0
    assert allocate_tensor(256 * MiB).data_ptr() != remapped.data_ptr()


def test_record_stream_defers_reuse():
    side = torch.cuda.Stream()
    host = torch.arange(MiB, dtype=torch.int32).pin_memory()
    set_memory_limit(64 * MiB)
    copies = []
    for _ in range(40):
        source = host.cuda(non_blocking=True)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            copies.append(torch.empty_like(host, pin_memory=True).copy_(source, non_blocking=True))
        source.record_stream(side)
        del source
        torch.empty_like(host, device="cuda").copy_(host.flip(0).pin_memory(), non_blocking=True)
    torch.cuda.synchronize()
    assert all(copy.equal(host) for copy in copies)


@pytest.mark.parametrize("next_action", ["write on third stream", "empty cache", "reach limit"])
def test_unrecorded_stream_use_is_safe(next_action, executes_kernels):
    """As with the native allocator, only the allocating stream must wait before reuse."""
    owner, reader, third = (torch.cuda.Stream() for _ in range(3))
    values = torch.arange(8 * MiB).pin_memory()
    result = torch.empty_like(values, pin_memory=True)
    with torch.cuda.stream(owner):
        source = values.cuda(non_blocking=True)
    owner.synchronize()
    with torch.cuda.stream(reader):
        if executes_kernels:
            torch.cuda._sleep(10**8)
        result.copy_(source, non_blocking=True)
    del source
    if next_action == "empty cache":
        torch.cuda.empty_cache()
    elif next_action == "reach limit":
        set_memory_limit(100 * MiB)
    with torch.cuda.stream(third):
        values.flip(0).pin_memory().cuda(non_blocking=True)
    torch.cuda.synchronize()
    assert result.equal(values)


def test_tensor_can_outlive_external_stream():
    driver = ctypes.CDLL("libcuda.so.1")
    torch.cuda.synchronize()
    handle = ctypes.c_void_p()
    assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        address = allocate_tensor(64 * MiB).data_ptr()
        tensor = torch.ones(64 * MiB, dtype=torch.uint8).cuda()
    assert tensor.data_ptr() == address
    assert driver.cuStreamDestroy_v2(handle) == 0
    del tensor
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 64 * MiB


@pytest.mark.idle_device
def test_raw_allocation_and_disabled_caching():
    pointer = torch.cuda.caching_allocator_alloc(MiB, stream=torch.cuda.Stream())
    torch.cuda.caching_allocator_delete(pointer)
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.cuda.caching_allocator_delete(pointer)
    free = torch.cuda.mem_get_info()[0]
    torch.cuda.caching_allocator_enable(False)
    uncached = allocate_tensor(256 * MiB)
    torch.cuda.caching_allocator_enable(True)
    assert torch.cuda.mem_get_info()[0] <= free - 256 * MiB
    del uncached
    assert torch.cuda.mem_get_info()[0] > free - 64 * MiB


@pytest.mark.parametrize(
    "allocate", [allocate_tensor, lambda n: torch.UntypedStorage(n, device="cuda")]
)
def test_garbage_is_collected_before_a_request_fails(allocate):
    set_memory_limit(512 * MiB)
    gc.disable()
    try:
        cycle = [allocate_tensor(400 * MiB)]
        cycle.append(cycle)
        del cycle
        assert allocate(400 * MiB).data_ptr() != 0
    finally:
        gc.enable()


def test_callback_blocked_by_allocating_thread_does_not_deadlock():
    set_memory_limit(64 * MiB)
    lock, has_run = threading.Lock(), threading.Event()

    def callback(_):
        with lock:
            has_run.set()

    with millpond.on_pressure(callback), lock, pytest.raises(torch.OutOfMemoryError):
        allocate_tensor(128 * MiB)
    assert has_run.wait(60)
    time.sleep(1)  # Wait for the garbage collection that follows the callback.


@pytest.mark.two_gpus
def test_devices_have_separate_pools_and_support_peer_copies():
    values = torch.arange(MiB)
    peer_tensor = values.cuda(0).to(1)
    assert torch.cuda.memory_allocated(1) == values.nbytes
    peer_tensor.record_stream(torch.cuda.default_stream(0))
    peer_tensor.record_stream(torch.cuda.Stream(0))
    assert peer_tensor.to(0).cpu().equal(values)
    del peer_tensor
    assert torch.cuda.memory_allocated(1) == 0
    assert torch.cuda.current_device() == 0
