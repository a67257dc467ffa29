"""Compiles the module through which `millpond bench` and `report` run PyTorch's allocator."""

from pathlib import Path

from ._layout import LIBRARIES, PACKAGE
from ._native import MillpondError
from ._torch_extension import Extension, build_extension, find_cuda_torch_build


def build_baseline(*, is_emulated: bool) -> Path:
    build = find_cuda_torch_build()
    # NVIDIA's own runtime cannot start on the emulator.
    runtime = f"libcudart.so.{build.get_cuda_major()}"
    if is_emulated and not (LIBRARIES / "millpond/emulator" / runtime).exists():
        raise MillpondError(
            f"PyTorch {build.version} needs {runtime}, which is not emulated. Use --device cuda."
        )
    # The command does not import PyTorch, so the module must locate PyTorch's libraries.
    link_flags = ("-Xlinker", f"-rpath={build.root / 'lib'}", "-Wl,-Bsymbolic-functions")
    baseline = Extension("baseline", PACKAGE / "_baseline", link_flags)
    return build_extension(baseline, build, retry_failure=False)
