"""Millpond as CuPy's allocator: `import millpond.cupy; millpond.cupy.install()`."""

import contextlib
import itertools

from . import _fallbacks, _native
from ._clients import Client

__all__ = ["install"]

_clients: dict[int, Client] = {}


def _get_client(device: int) -> Client:
    if device not in _clients:
        client = Client("cupy", device)
        # CuPy's own pool keeps a freed block for its stream, and programs rely on that.
        _native.allow_unrecorded_uses_by_default(client.handle)
        _clients[device] = client
        # CuPy's kernels access peer memory, and cudaDeviceEnablePeerAccess omits cuMemMap pages.
        for owner, peer in itertools.permutations(list(_clients), 2):
            with contextlib.suppress(ValueError):  # CuPy reports unsupported peer access.
                _native.enable_peer_access(_clients[owner].handle, peer)
    return _clients[device]


def install() -> None:
    """Makes CuPy allocate from each device's default pool. Does not initialize CUDA."""
    import cupy

    class OutOfMemoryError(cupy.cuda.memory.OutOfMemoryError, _native.OutOfMemoryError):  # type: ignore[misc]
        def __init__(self, size: int, message: str) -> None:
            super().__init__(size, 0, 0)
            self.args = (message,)

    def allocate(size: int, device: int) -> int:
        client, stream = _get_client(device), cupy.cuda.get_current_stream().ptr
        try:
            pointer = client.allocate(size, stream)
        except _native.OutOfMemoryError as error:
            raise OutOfMemoryError(size, str(error)) from None
        # The array may outlive the stream.
        _native.bind(client.handle, pointer, stream)
        return pointer

    def free(pointer: int, device: int) -> None:
        _native.free_bound(_get_client(device).handle, pointer)

    cupy.cuda.set_allocator(cupy.cuda.PythonFunctionAllocator(allocate, free).malloc)
    _fallbacks.fall_back_on_rdma_import(
        "cupy", lambda: cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
    )
