"""Builds the libtorch example against the installed package, and runs it without Python."""

import subprocess
from pathlib import Path

import pytest
from conftest import BUILD, IS_EMULATED

EXAMPLE = Path(__file__).parents[2] / "docs/examples/first_libtorch.cc"

# find_package(Torch) needs a complete CUDA toolkit, so the libraries are named directly.
PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(example LANGUAGES CXX)
find_package(millpond REQUIRED)
add_executable(example {example})
target_include_directories(example SYSTEM PRIVATE {packages}/torch/include
                           {packages}/nvidia/cu13/include)
target_compile_options(example PRIVATE -idirafter {packages}/triton/backends/nvidia/include)
target_link_directories(example PRIVATE {packages}/torch/lib)
target_link_options(example PRIVATE LINKER:--no-as-needed LINKER:--allow-shlib-undefined)
target_link_libraries(example PRIVATE millpond::libtorch torch_cuda torch_cpu c10_cuda c10
                      {packages}/nvidia/cu13/lib/libcudart.so.13)
"""


def run_command(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.mark.skipif(not IS_EMULATED, reason="Requires the build tree.")
def test_libtorch_allocates_from_default_pool(tmp_path):
    packages = next(BUILD.glob("torch-newest/lib/*/site-packages"))
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    run_command("cmake", "--install", BUILD, "--prefix", prefix)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT.format(example=EXAMPLE, packages=packages))
    run_command("cmake", "-GNinja", "-S", tmp_path, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    run_command("cmake", "--build", build)
    flags = ["--emulate", "16GiB", "--without-millpond"]
    output = run_command(prefix / "bin/millpond", "run", *flags, "--", build / "example")
    assert f"Allocated: {64 << 20} bytes" in output
    assert "Out of memory on GPU 0: requested 2.00 GiB" in output
    assert "Millpond emulator:" not in output
