"""Millpond, a GPU caching memory allocator. Importing it does not initialize CUDA.

For PyTorch: `import millpond.torch; millpond.torch.install()`.
"""

from ._clients import ClientUsage, clients
from ._layout import get_install_prefix
from ._native import MillpondError, OutOfMemoryError, Registration, get_version
from ._pool import Options, Pool, Statistics, default_pool
from ._pressure import garbage_collection, on_pressure
from ._suspend import SuspendResult

__version__ = get_version()
__all__ = [
    "ClientUsage",
    "MillpondError",
    "Options",
    "OutOfMemoryError",
    "Pool",
    "Registration",
    "Statistics",
    "SuspendResult",
    "clients",
    "default_pool",
    "garbage_collection",
    "get_install_prefix",
    "on_pressure",
]
