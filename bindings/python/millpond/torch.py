"""Millpond as PyTorch's CUDA allocator: `import millpond.torch; millpond.torch.install()`.

`python -m millpond.torch` compiles the layer in advance, and prints its path.
"""

import ctypes
import multiprocessing
import sys
from collections.abc import Callable
from types import ModuleType

from . import _fallbacks, _native, _quota, _torch_backend, _torch_extension, _torch_layer
from ._native import MillpondError
from ._pool import OptionValue, format_options

__all__ = ["install"]

_ALREADY_INITIALIZED = -2
_is_served_by_interposer = False


class _LayerLoadError(MillpondError):
    pass


class _WorkerInstaller:
    """Installs Millpond in a spawned worker, before any tensor that was sent to it is opened."""

    def __init__(self, options: dict[str, OptionValue]) -> None:
        self.options = options

    def __reduce__(self) -> tuple[Callable[..., "_WorkerInstaller"], tuple[dict[str, OptionValue]]]:
        return _install_in_worker, (self.options,)


_worker_installer = _WorkerInstaller({})


def _install_in_worker(options: dict[str, OptionValue]) -> _WorkerInstaller:
    install(**options)
    return _worker_installer


def install(**options: OptionValue) -> None:
    """Makes Millpond PyTorch's allocator, in this process and those that multiprocessing starts.

    Call it before PyTorch first uses a GPU. It does not initialize CUDA. Options apply to each
    device's default pool, on top of MILLPOND_OPTIONS: `install(limit="8GiB")`. A later call, or
    `default_pool().set_options()`, changes them.
    """
    _native.check_options(format_options(_worker_installer.options | options))
    if _fallbacks.is_torch_memory_saver_preloaded():
        print(
            "millpond: torch uses its own allocator, because torch_memory_saver is preloaded.",
            file=sys.stderr,
        )
        return
    try:
        import torch
    except ModuleNotFoundError as error:
        raise MillpondError(f"PyTorch is needed: pip install torch. ({error})") from error
    if not _is_served_by_interposer:
        _install_layer(torch)
    _torch_backend.ignore_backend_setting(torch)
    if options:
        _native.update_default_options(format_options(options))

    _worker_installer.options |= options
    # _config is pickled before a child's arguments, and the child passes it to its own children.
    multiprocessing.current_process()._config["millpond"] = _worker_installer  # type: ignore[attr-defined]


def _install_layer(torch: ModuleType) -> None:
    already_initialized_error = MillpondError(
        "PyTorch has already initialized its own allocator. Call millpond.torch.install() before "
        "anything uses the GPU, or run the script as: millpond run -- python SCRIPT"
    )
    if torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() != "millpond":
        raise already_initialized_error
    try:
        layer = ctypes.CDLL(str(_torch_layer.build_layer()))
    except OSError as error:  # For example, Python's libstdc++ is older than the compiler's.
        raise _LayerLoadError(f"Cannot load the PyTorch layer. ({error})") from error
    status = layer.millpond_torch_install(ctypes.py_object(torch.OutOfMemoryError))
    if status == _ALREADY_INITIALIZED:
        raise already_initialized_error
    _native.check_status(status)
    _fallbacks.enable_torch_fallbacks(layer._name)
    _quota.wrap_memory_query(torch._C._cudart, "cudaMemGetInfo")
    _quota.wrap_memory_query(torch._C, "_accelerator_getMemoryInfo")


def _select_backend() -> None:
    """Chooses the layer or the interposer. `millpond run` calls it before PyTorch loads."""
    global _is_served_by_interposer
    if _fallbacks.is_torch_memory_saver_preloaded():
        return
    try:
        if _torch_extension.find_torch_build().cuda_version is None:
            return
        _torch_layer.build_layer(retry_failure=False)
    except MillpondError as error:
        _is_served_by_interposer = True
        _torch_backend.select_async_backend()
        print(
            "millpond: serving torch through cudaMallocAsync, without memory snapshots, MemPool, "
            "CUDA graph trees or tensors shared between processes. " + str(error).splitlines()[-1],
            file=sys.stderr,
        )
    else:
        _torch_backend.remove_backend_setting()


def _install_on_import() -> None:
    """`millpond run` calls it after PyTorch loads, when the backend can no longer change."""
    global _is_served_by_interposer
    try:
        install()
    except _LayerLoadError as error:
        _is_served_by_interposer = True
        print(f"millpond: torch uses its own allocator. {error}", file=sys.stderr)


if __name__ == "__main__":
    try:
        print(_torch_layer.build_layer())
    except MillpondError as build_error:
        sys.exit(f"millpond: {build_error}")
