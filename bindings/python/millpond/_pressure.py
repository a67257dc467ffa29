"""Python pressure callbacks, which run before an allocation fails."""

import atexit
import contextlib
import ctypes
import gc
import sys
from collections.abc import Callable
from ctypes import c_double, c_size_t, c_void_p

from . import _native
from ._layout import LIBRARIES
from ._native import Registration

_CALLBACK_TIMEOUT_SECONDS = 5.0
_callbacks: dict[object, Callable[[int], object]] = {}


def on_pressure(callback: Callable[[int], object]) -> Registration:
    """Registers `callback(size)` to free about `size` bytes before an allocation fails.

    It applies to all pools. The callback runs on a separate thread, and the allocation waits up to
    five seconds for it. If it raises, the exception is printed and the other callbacks still run.
    """
    if not callable(callback):
        raise TypeError(f"{callback!r} is not callable.")
    key = object()
    _callbacks[key] = callback
    return Registration(lambda: _callbacks.pop(key))


# Garbage collection runs last, so that it also collects what the callbacks have dereferenced.
_is_gc_enabled = [True]
garbage_collection = Registration(_is_gc_enabled.clear)
"""Python's garbage collection, which is a pressure callback until this is closed."""


def _run_callbacks(size: int) -> None:
    for callback in list(_callbacks.values()):
        try:
            callback(size)
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
    if _is_gc_enabled:
        gc.collect()


_c_callback = ctypes.CFUNCTYPE(None, c_size_t)(_run_callbacks)


class _Relay(ctypes.Structure):
    _fields_ = (("functions", c_void_p * 4), ("timeout_seconds", c_double))


def _register_relay() -> tuple[_Relay, c_void_p]:
    python = ctypes.pythonapi
    functions = (
        _c_callback,
        python.PyGILState_Check,
        python.PyEval_SaveThread,
        python.PyEval_RestoreThread,
    )
    relay = _Relay(
        tuple(ctypes.cast(function, c_void_p) for function in functions), _CALLBACK_TIMEOUT_SECONDS
    )
    entry_point = ctypes.CDLL(str(LIBRARIES / "millpond/libmillpond_relay.so")).millpond_relay
    handle = c_void_p()
    _native.on_any_pressure(ctypes.cast(entry_point, c_void_p), ctypes.byref(relay), handle)
    return relay, handle


# In a child forked after CUDA initialization, the import succeeds and the first call raises.
with contextlib.suppress(_native.MillpondError):
    _relay, _handle = _register_relay()
    atexit.register(_native.unregister, _handle)
