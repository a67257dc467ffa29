"""ctypes bindings for the C API, so that one wheel works with every Python version."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from ._layout import LIBRARIES

LIBRARY_FILE = LIBRARIES / "libmillpond.so.0.3"
_library = ctypes.CDLL(str(LIBRARY_FILE))
_library.millpond_last_error.restype = _library.millpond_version.restype = c_char_p


class MillpondError(RuntimeError):
    """The driver is missing, the device has faulted, or the call is invalid in this state."""


class OutOfMemoryError(MillpondError, MemoryError):
    """The request failed after all reclaimable memory was reclaimed."""


_ERROR_TYPES: dict[int, type[Exception]] = {1: OutOfMemoryError, 2: ValueError, 3: ValueError}


def check_status(status: int) -> None:
    if status != 0:
        message = _library.millpond_last_error().decode(errors="replace")
        raise _ERROR_TYPES.get(status, MillpondError)(message)


def _declare_function(name: str, *arguments: Any, has_status: bool = True) -> Callable[..., None]:
    function = _library[f"millpond_{name}"]
    function.argtypes = arguments
    function.restype = check_status if has_status else None
    return function


_OutPointer = POINTER(c_void_p)
default_pool = _declare_function("default_pool", c_int, _OutPointer)
create_pool = _declare_function("create_pool", c_int, c_char_p, _OutPointer)
destroy_pool = _declare_function("destroy_pool", c_void_p)
check_options = _declare_function("check_options", c_char_p)
set_options = _declare_function("set_options", c_void_p, c_char_p)
update_default_options = _declare_function("update_default_options", c_char_p)
allow_unrecorded_uses_by_default = _declare_function("allow_unrecorded_uses_by_default", c_void_p)
read_options = _declare_function("read_options", c_void_p, c_void_p, c_size_t)
read_statistics = _declare_function("read_statistics", c_void_p, c_void_p, c_size_t)
reset_peaks = _declare_function("reset_peaks", c_void_p)
allocate = _declare_function("allocate", c_void_p, c_size_t, c_void_p, _OutPointer)
free = _declare_function("free", c_void_p, c_void_p, c_void_p)
record_use = _declare_function("record_use", c_void_p, c_void_p, c_void_p)
name_client = _declare_function("name_client", c_char_p, POINTER(c_uint))
allocate_for = _declare_function("allocate_for", c_void_p, c_size_t, c_void_p, c_uint, _OutPointer)
allocate_for_any_stream = _declare_function(
    "allocate_for_any_stream", c_void_p, c_size_t, c_uint, _OutPointer
)
free_after_device = _declare_function("free_after_device", c_void_p, c_void_p)
bind = _declare_function("bind", c_void_p, c_void_p, c_void_p)
free_bound = _declare_function("free_bound", c_void_p, c_void_p)
visit_clients = _declare_function("visit_clients", c_void_p, c_void_p, c_void_p)
read_onnxruntime_hooks = _declare_function("read_onnxruntime_hooks", c_int, c_void_p)
prepare_for_reset = _declare_function("prepare_for_reset", c_void_p)
enable_peer_access = _declare_function("enable_peer_access", c_void_p, c_int)
export_block = _declare_function("export", c_void_p, c_void_p, c_char_p)
import_block = _declare_function("import", c_void_p, c_char_p, _OutPointer, _OutPointer)
trim = _declare_function("trim", c_void_p, c_size_t, POINTER(c_size_t))
empty_cache = _declare_function("empty_cache", c_void_p, POINTER(c_size_t))
make_room = _declare_function("make_room", c_void_p, c_size_t)
read_obtainable_bytes = _declare_function("read_obtainable_bytes", c_void_p, POINTER(c_size_t))
read_quota = _declare_function("read_quota", c_int, POINTER(c_size_t), POINTER(c_size_t))
tag_allocations = _declare_function("tag_allocations", c_void_p, c_char_p, _OutPointer)
suspend = _declare_function("suspend", c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_size_t)
resume = _declare_function("resume", c_void_p, c_void_p, c_size_t, c_int)
record = _declare_function("record", c_void_p, c_char_p, _OutPointer)
on_any_pressure = _declare_function("on_any_pressure", c_void_p, c_void_p, _OutPointer)
unregister = _declare_function("unregister", c_void_p, has_status=False)


def get_version() -> str:
    return str(_library.millpond_version().decode())


class Registration:
    """Remains active until `close()` is called or its `with` block exits."""

    def __init__(self, on_close: Callable[[], object]) -> None:
        self._on_close = [on_close]

    def close(self) -> None:
        while self._on_close:
            self._on_close.pop()()

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
