"""Shows the process's quota in a framework's memory queries, also without `millpond run`."""

from ctypes import c_size_t

from . import _native
from ._pool import default_pool

_wrapped_names: set[str] = set()


def clamp_to_quota(device: int, free_bytes: int, total_bytes: int) -> tuple[int, int]:
    """The default pool's own `limit` and `fraction` lower only the free bytes."""
    pool = default_pool(int(device))
    if (options := pool.options()).limit is not None or options.fraction < 1:
        obtainable = c_size_t()
        _native.read_obtainable_bytes(pool._handle, obtainable)
        free_bytes = min(free_bytes, obtainable.value)
    total, available = c_size_t(), c_size_t()
    _native.read_quota(int(device), total, available)
    return min(free_bytes, available.value), min(total_bytes, total.value)


def wrap_memory_query(module: object, name: str) -> None:
    """Wraps `module.name(device)`, which returns the free and the total bytes, once."""
    query = getattr(module, name, None)
    if query is not None and name not in _wrapped_names:
        _wrapped_names.add(name)
        setattr(module, name, lambda device: clamp_to_quota(device, *query(device)))
