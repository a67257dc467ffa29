"""Pools, with their options and statistics."""

import contextlib
import ctypes
import operator
import os
import weakref
from collections.abc import Iterator, Mapping
from ctypes import c_double, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass, fields
from typing import Any

from . import _native, _suspend
from ._native import Registration
from ._suspend import SuspendAction, SuspendResult

OptionValue = int | float | str | bool | os.PathLike[str] | None
_UNSET = c_size_t(-1).value
_CURRENT_DEVICE = -1
_SLOW_PATH_STAGES = (
    "reuse_finished",
    "grow",
    "borrow",
    "defragment",
    "release",
    "pressure_callback",
    "host_wait",
    "spend_headroom",
)


@dataclass(frozen=True)
class Options:
    """Sizes are in bytes. None selects the default."""

    limit: int | None
    fraction: float
    max_growth: int | None
    preallocate: int
    headroom: int | None
    debug: bool
    allow_unrecorded_uses: bool
    oom_snapshot: str | None = None
    idle_seconds: float = 20
    host_overflow: int = 0


@dataclass(frozen=True)
class Statistics:
    live_bytes: int
    peak_live_bytes: int
    held_bytes: int
    peak_held_bytes: int
    cached_bytes: int
    pending_bytes: int
    reserved_address_bytes: int
    live_blocks: int
    allocations: int
    misses: int
    failures: int
    memory_calls: int
    stream_waits: int
    host_waits: int
    slow_path_stages: dict[str, int]
    uses_plain_segments: bool
    suspended_bytes: int = 0
    host_copy_bytes: int = 0
    overflow_bytes: int = 0
    peak_overflow_bytes: int = 0
    overflow_allocations: int = 0


_C_FIELD_TYPES: dict[str, Any] = {
    "fraction": c_double,
    "idle_seconds": c_double,
    "oom_snapshot": ctypes.c_char * 4096,
}


class _COptions(ctypes.Structure):
    _fields_ = tuple(
        (field.name, _C_FIELD_TYPES.get(field.name, c_size_t)) for field in fields(Options)
    )


def _format_option(name: str, value: OptionValue) -> bytes:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if name == "oom_snapshot" and "," in str(value):
        raise ValueError(f"oom_snapshot={value} contains a comma, which separates options.")
    return os.fsencode(f"{name}={'default' if value is None else value}")


def format_options(options: dict[str, OptionValue]) -> bytes:
    return b",".join(_format_option(name, value) for name, value in options.items())


def _to_device_ordinal(device: int | None) -> int:
    if device is not None and not 0 <= device < 2**31:
        raise ValueError(f"device={device} is not a valid device ordinal.")
    return _CURRENT_DEVICE if device is None else device


def _validate_size(size: int) -> int:
    # ctypes wraps out-of-range integers silently.
    if not 0 <= operator.index(size) <= _UNSET:
        raise ValueError(f"size={size} is outside the range of size_t.")
    return size


class Pool:
    """A stream-ordered cache of one device's memory, released when the object is collected.

    Options are written as in MILLPOND_OPTIONS: `Pool(0, limit="8GiB", fraction=0.5)`. Stream
    handles and pointers are integers, and stream 0 is the legacy default stream.
    """

    def __init__(self, device: int | None = None, **options: OptionValue) -> None:
        self._handle = c_void_p()
        _native.create_pool(_to_device_ordinal(device), format_options(options), self._handle)
        weakref.finalize(self, _native.destroy_pool, self._handle).atexit = False

    def allocate(self, size: int, stream: int = 0) -> int:
        pointer = c_void_p()
        _native.allocate(self._handle, _validate_size(size), stream, pointer)
        return pointer.value or 0

    def free(self, pointer: int, stream: int = 0) -> None:
        """Frees a block after the work queued on the stream so far."""
        _native.free(self._handle, pointer, stream)

    def record_use(self, pointer: int, stream: int) -> None:
        """Records that `stream` also uses the block, so that reuse waits for that stream."""
        _native.record_use(self._handle, pointer, stream)

    def trim(self, keep: int = 0) -> int:
        """Releases cached memory down to `keep` bytes without waiting. Returns bytes released."""
        released = c_size_t()
        _native.trim(self._handle, _validate_size(keep), released)
        return released.value

    def empty_cache(self) -> int:
        """Waits for pending frees, then releases all cached memory. Returns bytes released."""
        released = c_size_t()
        _native.empty_cache(self._handle, released)
        return released.value

    def make_room(self, size: int) -> None:
        """Reclaims memory until `size` bytes are free on the device, for a library's own use."""
        _native.make_room(self._handle, _validate_size(size))

    @contextlib.contextmanager
    def tag(self, name: str) -> Iterator[None]:
        """Tags what this thread allocates in the `with` block, for `suspend` and `resume`."""
        handle = c_void_p()
        _native.tag_allocations(self._handle, _suspend.encode_tag(name), handle)
        try:
            yield
        finally:
            _native.unregister(handle)

    def suspend(
        self, actions: Mapping[str, SuspendAction] | None = None, *, default: SuspendAction = "keep"
    ) -> SuspendResult:
        """Moves the allocated blocks to host memory, and releases the pool's device memory.

        `actions` maps tags, and "" for the untagged blocks, to "keep", "discard" or "leave".
        `default` applies to the rest. No work may access a suspended block until `resume`.
        """
        return _suspend.suspend_pool(self._handle, actions or {}, default)

    def resume(self, *tags: str, retain_host_memory: bool = False) -> None:
        """Restores the blocks of `tags`, or all blocks, at their addresses.

        `retain_host_memory` keeps the host memory pinned, which speeds up later cycles.
        """
        _suspend.resume_pool(self._handle, tags, retain_host_memory)

    def set_options(self, **options: OptionValue) -> None:
        """Sets the given options and leaves the others unchanged."""
        _native.set_options(self._handle, format_options(options))

    def options(self) -> Options:
        c_struct = _COptions()
        _native.read_options(self._handle, ctypes.byref(c_struct), ctypes.sizeof(c_struct))
        values = {field.name: getattr(c_struct, field.name) for field in fields(Options)}
        values.update(
            debug=bool(c_struct.debug), allow_unrecorded_uses=bool(c_struct.allow_unrecorded_uses)
        )
        values.update(oom_snapshot=os.fsdecode(c_struct.oom_snapshot) or None)
        values.update((name, None) for name, value in values.items() if value == _UNSET)
        return Options(**values)

    def statistics(self) -> Statistics:
        c_struct = (c_uint64 * (len(fields(Statistics)) - 1 + len(_SLOW_PATH_STAGES)))()
        _native.read_statistics(self._handle, c_struct, ctypes.sizeof(c_struct))
        values = iter(c_struct)
        by_name: dict[str, Any] = {
            field.name: {name: next(values) for name in _SLOW_PATH_STAGES}
            if field.name == "slow_path_stages"
            else next(values)
            for field in fields(Statistics)
        }
        by_name["uses_plain_segments"] = bool(by_name["uses_plain_segments"])
        return Statistics(**by_name)

    def reset_peaks(self) -> None:
        _native.reset_peaks(self._handle)

    def record(self, path: str | os.PathLike[str]) -> Registration:
        """Writes the live blocks and all later calls to a new file, for `millpond replay`."""
        handle = c_void_p()
        _native.record(self._handle, os.fsencode(path), handle)
        return Registration(lambda: _native.unregister(handle))


def default_pool(device: int | None = None) -> Pool:
    """Returns the process-wide pool of `device`. None selects the current device."""
    pool = Pool.__new__(Pool)
    pool._handle = c_void_p()
    _native.default_pool(_to_device_ordinal(device), pool._handle)
    return pool
