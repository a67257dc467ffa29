"""One of two ranks, which share and register memory as inference servers do.

The calls are those of the custom all-reduce in vLLM, SGLang and FlashInfer, and of PyTorch's NCCL
buffer registration.
"""

import ctypes
import gc
import os

import torch
import torch.distributed as dist

MIB = 1 << 20
RANGE_START_ADDR = 11
LAZY_ENABLE_PEER_ACCESS = 1
# The interposer replaces the functions that dlsym finds in the driver.
driver = ctypes.CDLL("libcuda.so.1")


class IpcHandle(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 64),)


def call_driver(name, *arguments):
    assert getattr(driver, name)(*arguments) == 0, name


def export_address(address):
    base, handle = ctypes.c_uint64(), IpcHandle()
    call_driver(
        "cuPointerGetAttribute", ctypes.byref(base), RANGE_START_ADDR, ctypes.c_uint64(address)
    )
    call_driver("cuIpcGetMemHandle", ctypes.byref(handle), base)
    return bytes(handle), address - base.value


def check_peer_reads_own_write(address, size):
    """Exports `address`, and reads the last byte of the other rank's buffer."""
    exports = [None, None]
    dist.all_gather_object(exports, export_address(address), group=cpu_group)
    handle, offset = exports[1 - rank]
    base, value = ctypes.c_uint64(), ctypes.c_ubyte(rank + 1)
    call_driver(
        "cuIpcOpenMemHandle_v2",
        ctypes.byref(base),
        IpcHandle.from_buffer_copy(handle),
        LAZY_ENABLE_PEER_ACCESS,
    )
    one_byte = ctypes.c_size_t(1)
    call_driver(
        "cuMemcpyHtoD_v2", ctypes.c_uint64(address + size - 1), ctypes.byref(value), one_byte
    )
    torch.cuda.synchronize()
    dist.barrier(cpu_group)
    call_driver(
        "cuMemcpyDtoH_v2",
        ctypes.byref(value),
        ctypes.c_uint64(base.value + offset + size - 1),
        one_byte,
    )
    assert value.value == 2 - rank
    call_driver("cuIpcCloseMemHandle", base)
    dist.barrier(cpu_group)


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)

# NCCL must not register these, which Millpond releases below.
early_pool = torch.cuda.MemPool()
with torch.cuda.use_mem_pool(early_pool):
    early_tensors = [allocate(200 * MIB)]
early_tensors.append(allocate(200 * MIB))

dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
cpu_group = dist.new_group(backend="gloo")
dist.all_reduce(torch.ones(4, device="cuda"))
torch.cuda.synchronize()
del early_tensors, early_pool
gc.collect()
torch.cuda.empty_cache()
assert torch.cuda.memory_reserved() < 200 * MIB

# The buffers of a captured all-reduce are freed before they are exported.
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    output = allocate(3 * MIB).fill_(0)
    addresses = {size: allocate(size).fill_(0).data_ptr() for size in (4096, 4 * MIB, 90 * MIB)}
for size, address in addresses.items():
    check_peer_reads_own_write(address, size)

tensors = [allocate(3 * MIB), allocate(90 * MIB)]
check_peer_reads_own_write(tensors[1][MIB:].data_ptr(), 89 * MIB)

pool = torch.cuda.MemPool()
with torch.cuda.use_mem_pool(pool):
    registered = allocate(30 * MIB)
backend = dist.group.WORLD._get_backend(torch.device("cuda"))
backend.register_mem_pool(pool)
dist.all_reduce(registered)
torch.cuda.synchronize()
backend.deregister_mem_pool(pool)

dist.destroy_process_group()
print("all checks passed")
