"""Programs that nvcc builds."""

import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import BUILD, IS_EMULATED

TEST_DIRECTORY = Path(__file__).parent
INCLUDE = f"-I{TEST_DIRECTORY.parents[1]}/allocator/include"

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="Requires nvcc.")


def build_and_run(source, directory, *flags):
    program = directory / Path(source).stem
    # NVIDIA's runtime cannot initialize on the emulated driver.
    runtime = "shared" if IS_EMULATED else "static"
    command = [
        "nvcc",
        "-std=c++20",
        "-arch=sm_80",
        f"-cudart={runtime}",
        TEST_DIRECTORY / source,
        *flags,
    ]
    subprocess.run([*command, "-o", program], check=True)
    emulate = ["--emulate", "16GiB"] if IS_EMULATED else []
    command = [BUILD / "bin/millpond", "run", "--summary", *emulate, "--", program]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Millpond emulator:" not in result.stderr
    return result.stdout + result.stderr


def test_unmodified_program_allocates_from_pool(tmp_path):
    output = build_and_run("unmodified.cu", tmp_path)
    assert "  unmodified: " in output
    assert "peak 1000.00 MiB" in output
    assert IS_EMULATED or "last=31" in output


def test_thrust_and_cccl_are_safe_on_any_stream(tmp_path):
    flags = [INCLUDE, f"-L{BUILD}/lib", "-lmillpond", f"-Xlinker=-rpath={BUILD}/lib"]
    flags.append("-DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE")
    output = build_and_run("adapters.cu", tmp_path, *flags)
    assert "cccl: 40 allocations, peak 400.00 MiB" in output
    assert "thrust: 22 allocations, peak 200.00 MiB" in output
    assert "request-beyond-card" in output
    assert IS_EMULATED or "minimum=3" in output


@pytest.mark.skipif(not IS_EMULATED, reason="Runs only with the emulator's environments.")
def test_memory_resource_compiles_with_newest_rmm():
    (headers,) = BUILD.glob("frameworks-new/lib/*/site-packages/librmm/include")
    source = """
#include <millpond/memory_resource.h>
#include <rmm/mr/per_device_resource.hpp>
void Install() { rmm::mr::set_current_device_resource(millpond::MemoryResource()); }
"""
    cuda = Path(shutil.which("nvcc")).resolve().parents[1] / "include"
    include_directories = [
        headers,
        headers / "rapids",
        headers.parents[1] / "rapids_logger/include",
        cuda,
    ]
    command = [
        "g++",
        "-std=c++20",
        "-fsyntax-only",
        INCLUDE,
        *(f"-I{directory}" for directory in include_directories),
    ]
    subprocess.run([*command, "-xc++", "-"], input=source, text=True, check=True)
