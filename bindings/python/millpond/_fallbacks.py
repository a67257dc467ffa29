"""Detects the libraries that need cudaMalloc memory, which a framework's own allocator provides."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable

# RDMA registration can fail for a buffer that spans several of Millpond's pages.
_RDMA_PACKAGES = ("nixl", "nixl_cu12", "nixl_cu13", "mooncake", "ucxx", "ucp")


@functools.cache
def _print_in_summary(message: str) -> None:
    # At once, since a multiprocessing worker runs no exit handler.
    if "MILLPOND_SUMMARY" in os.environ:
        print(f"millpond: {message}", file=sys.stderr)


class _RdmaImportWatcher:
    """An import finder that finds nothing, and calls `callback` when an RDMA package loads."""

    def __init__(self, callback: Callable[[str], None]) -> None:
        self.callback: Callable[[str], None] | None = callback

    def find_spec(self, name: str, *_: object) -> None:
        # A search for the top-level package may only be checking whether it is installed.
        package, separator, _module = name.partition(".")
        if separator and package in _RDMA_PACKAGES and self.callback is not None:
            callback, self.callback = self.callback, None
            callback(package)


def fall_back_on_rdma_import(framework: str, use_own_allocator: Callable[[], object]) -> None:
    """Calls `use_own_allocator` once an RDMA package is imported, or now if one already is."""

    def fall_back(package: str) -> None:
        use_own_allocator()
        _print_in_summary(
            f"{framework} uses its own allocator from now on, because {package} registers "
            "memory for RDMA."
        )

    watcher = _RdmaImportWatcher(fall_back)
    for name in list(sys.modules):
        watcher.find_spec(name)
    sys.meta_path.insert(0, watcher)


def is_torch_memory_saver_preloaded() -> bool:
    """That library pauses only the memory that PyTorch's own allocator gets from cudaMalloc."""
    return "torch_memory_saver" in os.environ.get("LD_PRELOAD", "")


def _is_torch_pool_native() -> bool:
    # Custom all-reduce kernels export a graph's buffers with cudaIpcGetMemHandle after the capture
    # has freed them, and NCCL registers the segments of private pools.
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return False
    _print_in_summary(
        "torch uses its own allocator for graph pools and MemPools, because other ranks may map "
        "their memory."
    )
    return True


_NATIVE_POOL_PREDICATE = ctypes.CFUNCTYPE(ctypes.c_bool)(_is_torch_pool_native)


@functools.cache
def enable_torch_fallbacks(layer_path: str) -> None:
    """Requires the layer to be installed."""
    layer = ctypes.CDLL(layer_path)
    layer.millpond_torch_set_native_pool_predicate(_NATIVE_POOL_PREDICATE)
    fall_back_on_rdma_import("torch", layer.millpond_torch_use_native_by_default)
