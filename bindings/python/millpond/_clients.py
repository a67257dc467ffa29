"""The frameworks that share a device's default pool."""

import ctypes
from ctypes import c_char_p, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from . import _native
from ._pool import default_pool


@dataclass(frozen=True)
class ClientUsage:
    live_bytes: int
    peak_live_bytes: int
    allocations: int


class _CClientUsage(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("live_bytes", c_size_t),
        ("peak_live_bytes", c_size_t),
        ("allocations", c_uint64),
    )


_Visitor = ctypes.CFUNCTYPE(None, c_void_p, ctypes.POINTER(_CClientUsage))


def clients(device: int | None = None) -> dict[str, ClientUsage]:
    """Returns each framework's usage of the device's default pool, by name."""
    usage_by_name = {}

    def add_usage(_: int, pointer: Any) -> None:
        usage = pointer.contents
        usage_by_name[usage.name.decode(errors="replace")] = ClientUsage(
            usage.live_bytes, usage.peak_live_bytes, usage.allocations
        )

    _native.visit_clients(default_pool(device)._handle, _Visitor(add_usage), None)
    return usage_by_name


class Client:
    """Allocates from a device's default pool on behalf of one framework."""

    def __init__(self, name: str, device: int) -> None:
        self.pool = default_pool(device)
        self.handle = self.pool._handle
        self._number = c_uint()
        _native.name_client(name.encode(), self._number)

    def allocate(self, size: int, stream: int) -> int:
        pointer = c_void_p()
        _native.allocate_for(self.handle, size, stream, self._number, pointer)
        return pointer.value or 0

    def allocate_for_any_stream(self, size: int) -> int:
        pointer = c_void_p()
        _native.allocate_for_any_stream(self.handle, size, self._number, pointer)
        return pointer.value or 0
