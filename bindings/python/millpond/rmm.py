"""Millpond as RMM's allocator, and so cuDF's: `import millpond.rmm; millpond.rmm.install()`."""

from typing import Any

from . import _native
from ._clients import Client

__all__ = ["install", "resource"]


def resource(device: int = 0) -> Any:
    """Returns an RMM memory resource that allocates from the device's default pool."""
    import rmm

    client = Client("rmm", device)

    def allocate(size: int, stream: Any) -> int:
        return client.allocate(size, stream.__cuda_stream__()[1])

    def deallocate(pointer: int, _size: int, stream: Any) -> None:
        _native.free(client.handle, pointer, stream.__cuda_stream__()[1])

    return rmm.mr.CallbackMemoryResource(allocate, deallocate)


def install(device: int = 0) -> None:
    """Sets `resource(device)` as RMM's memory resource for `device`."""
    import rmm

    rmm.mr.set_per_device_resource(device, resource(device))
