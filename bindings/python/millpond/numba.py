"""Millpond as Numba's allocator: `import millpond.numba; millpond.numba.install()`.

OptionValue NUMBA_CUDA_MEMORY_MANAGER=millpond.numba does the same.
"""

import ctypes
import weakref
from ctypes import c_void_p
from typing import Any

from numba import cuda
from numba.cuda.cudadrv import driver

from . import _native, _quota
from ._clients import Client
from ._pool import default_pool

__all__ = ["install"]

_TICKET_SIZE = 128


class _IpcHandle:
    """Replaces Numba's IpcHandle, since cuIpcGetMemHandle rejects cuMemMap memory."""

    def __init__(self, ticket: bytes, offset: int, size: int) -> None:
        self._ticket, self._offset, self.size = ticket, offset, size
        self._mappings: list[c_void_p] = []

    def open(self, context: Any) -> Any:
        pointer, mapping = c_void_p(), c_void_p()
        _native.import_block(
            default_pool(context.device.id)._handle, self._ticket, pointer, mapping
        )
        self._mappings.append(mapping)
        return cuda.MemoryPointer(context, c_void_p((pointer.value or 0) + self._offset), self.size)

    def close(self) -> None:
        while self._mappings:
            _native.unregister(self._mappings.pop())


class _MemoryManager(cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    interface_version = 1

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._client: Client | None = None
        self._sizes: dict[int, int] = {}  # By block address. reset() replaces the dict.

    def initialize(self) -> None:
        self._client = self._client or Client("numba", self.context.device.id)

    def memalloc(self, size: int) -> Any:
        assert self._client is not None
        handle, sizes = self._client.handle, self._sizes
        pointer = self._client.allocate_for_any_stream(size)
        sizes[pointer] = size

        def free() -> None:
            if sizes.pop(pointer, None) is not None:
                _native.free_after_device(handle, pointer)

        return cuda.MemoryPointer(
            weakref.proxy(self.context), c_void_p(pointer), size, finalizer=free
        )

    def get_memory_info(self) -> Any:
        free, total = _quota.clamp_to_quota(self.context.device.id, *driver.driver.cuMemGetInfo())
        return cuda.MemoryInfo(free=free, total=total)

    def get_ipc_handle(self, memory: Any) -> _IpcHandle:
        assert self._client is not None
        address = int(memory.device_pointer)
        for start, size in list(self._sizes.items()):
            if 0 <= address - start < size:
                ticket = ctypes.create_string_buffer(_TICKET_SIZE)
                _native.export_block(self._client.handle, start, ticket)
                return _IpcHandle(ticket.value, address - start, memory.size)
        raise ValueError("Only memory that Numba allocated can be exported.")

    def reset(self) -> None:
        super().reset()
        if self._client is None:
            return
        sizes, self._sizes = self._sizes, {}
        while sizes:
            _native.free_after_device(self._client.handle, sizes.popitem()[0])
        # cuda.close() resets the device next.
        statistics = self._client.pool.statistics()
        # With cuMemAlloc segments, prepare_for_reset would free the other clients' blocks.
        if statistics.live_blocks == 0 or not statistics.uses_plain_segments:
            _native.prepare_for_reset(self._client.handle)


_numba_memory_manager = _MemoryManager


def install() -> None:
    """Makes Millpond Numba's allocator. Call it before Numba first uses a GPU.

    Arrays can then be used on any stream.
    """
    if any(gpu.primary_context for gpu in getattr(driver.driver, "devices", {}).values()):
        raise _native.MillpondError(
            "Numba has already initialized its allocator. Call millpond.numba.install() before it "
            "uses the GPU, or set NUMBA_CUDA_MEMORY_MANAGER=millpond.numba."
        )
    cuda.set_memory_manager(_MemoryManager)
