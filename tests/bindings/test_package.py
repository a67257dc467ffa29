"""Builds another project against Millpond, installed or as a subdirectory."""

import sys

import pytest
from programs import BUILD, ROOT, find_cuda_headers, run


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    directory = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", BUILD, "--prefix", directory)
    return directory


@pytest.mark.parametrize("method", ["find_package", "add_subdirectory"])
def test_examples_build_and_run(method, prefix, tmp_path):
    definitions = [f"-DCMAKE_PREFIX_PATH={prefix}"]
    if method == "add_subdirectory":
        definitions = [f"-DMILLPOND_SOURCE_DIR={ROOT}", f"-DMILLPOND_WHEELS={BUILD / 'wheels'}"]
    run("cmake", "-GNinja", "-S", ROOT / "docs/examples", "-B", tmp_path, *definitions)
    run("cmake", "--build", tmp_path)
    emulator = str(next(prefix.glob("lib*/millpond/emulator")))
    output = run(tmp_path / "first_pool", LD_LIBRARY_PATH=emulator)
    assert "Allocated: 400.00 MiB" in output
    assert "the limit option, 512.00 MiB" in output
    assert "allocated a block" in run(tmp_path / "first_pool_c", LD_LIBRARY_PATH=emulator)
    if (BUILD / "bin/train_cnn").exists():
        output = run(tmp_path / "train_cnn", LD_LIBRARY_PATH=emulator)
        assert "step 200: loss" in output
        assert "Millpond emulator:" not in output
    error = run(tmp_path / "first_pool_c", status=1, CUDA_VISIBLE_DEVICES="")
    assert "NVIDIA driver" in error or "libcuda.so.1" in error


def test_installed_command_finds_the_emulator(prefix):
    trace = ROOT / "bench/traces/resnet50-prefetch.csv"
    assert "completed" in run(prefix / "bin/millpond", "replay", trace)


def test_library_exports_only_public_symbols(prefix):
    library = next(prefix.glob("lib*/libmillpond.so"))
    names = [
        line.split(" ", 2)[2] for line in run("nm", "-DC", "--defined-only", library).splitlines()
    ]
    assert "millpond_allocate" in names
    assert [name for name in names if "millpond" not in name.split("(")[0]] == []
    assert [name for name in names if "internal" in name] == []
    assert "cuda" not in run("readelf", "-d", library)


def test_soname_has_minor_version(prefix):
    library = next(prefix.glob("lib*/libmillpond.so"))
    assert "Library soname: [libmillpond.so.0.3]" in run("readelf", "-d", library)
    assert not library.with_name("libmillpond.so.0").exists()


def test_python_package_reports_library_version(prefix):
    package_directory = str(next(prefix.glob("lib*/millpond/python")))
    script = "import millpond; print(millpond.__version__)"
    assert run(sys.executable, "-c", script, PYTHONPATH=package_directory).strip() == "0.3.0"


@pytest.mark.parametrize(("version", "status"), [("0.2", 1), ("0.3", 0), ("0.4", 1)])
def test_find_package_accepts_only_same_minor_version(version, status, prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\n"
        "project(consumer LANGUAGES C)\n"
        f"find_package(millpond {version} REQUIRED)\n"
    )
    arguments = ["-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}"]
    output = run("cmake", "-GNinja", *arguments, status=status)
    assert ("version: 0.3.0" in output) == (status != 0)


TYPED_BUFFER_PROGRAM = """
#include <millpond/typed_buffer.h>
#include <cassert>
#include <cstdint>
#include <cstdio>

int main() {
  millpond::Pool& pool = millpond::Pool::Default();
  millpond::TypedBuffer<int> buffer(2, millpond::Stream::Legacy());
  int values[2] = {7, 9};
  assert(cudaMemcpy(buffer.data(), values, sizeof values, cudaMemcpyDefault) == cudaSuccess);
  buffer.Resize(1 << 20);
  const int* const address = buffer.data();
  for (const std::size_t count : {std::size_t{1} << 40, SIZE_MAX / 4 + 2}) {
    try {
      buffer.Resize(count);
      assert(false);
    } catch (const millpond::Error&) {
      assert(buffer.size() == 1 << 20 && buffer.data() == address);
    }
  }
  buffer.Resize(2);
  assert(buffer.capacity() == 1 << 20 && buffer.data() == address);
  buffer.ShrinkToFit();
  const millpond::TypedBuffer<int> moved = std::move(buffer);
  assert(buffer.size() == 0 && moved.capacity() == 2);
  values[0] = values[1] = 0;
  assert(cudaMemcpy(values, moved.data(), sizeof values, cudaMemcpyDefault) == cudaSuccess);
  std::printf("%d %d in %zu bytes", values[0], values[1], pool.statistics().live_bytes);
}
"""


def test_cxx17_program_built_with_pkg_config_resizes_typed_buffer(prefix, tmp_path):
    libraries = next(prefix.glob("lib*/pkgconfig")).parent
    emulator = libraries / "millpond/emulator"
    flags = run(
        "pkg-config", "--cflags", "--libs", "millpond", PKG_CONFIG_PATH=f"{libraries}/pkgconfig"
    ).split()
    source, program = tmp_path / "program.cc", tmp_path / "program"
    source.write_text(TYPED_BUFFER_PROGRAM)
    flags += [f"-I{find_cuda_headers()}", emulator / "libcudart.so.13"]
    search_path = f"{libraries}:{emulator}"
    run("c++", "-std=c++17", source, "-o", program, *flags, LD_LIBRARY_PATH=search_path)
    assert run(program, LD_LIBRARY_PATH=search_path) == "7 9 in 8 bytes"
