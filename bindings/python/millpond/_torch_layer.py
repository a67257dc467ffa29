"""Compiles the layer between PyTorch and Millpond, once for each build of PyTorch."""

from pathlib import Path

from ._layout import PACKAGE
from ._native import MillpondError
from ._torch_extension import Extension, build_extension, find_cuda_torch_build

LAYER = Extension("layer", PACKAGE / "_torch", ("-ltorch_cpu",))
_MIN_TORCH_VERSION = (2, 11)


def build_layer(*, retry_failure: bool = True) -> Path:
    build = find_cuda_torch_build()
    if build.get_release() < _MIN_TORCH_VERSION:
        raise MillpondError(
            f"Millpond's layer needs PyTorch 2.11 or later, and this is {build.version}. "
            "Run: pip install --upgrade torch"
        )
    return build_extension(LAYER, build, retry_failure=retry_failure)
