"""`millpond run` without the compiled layer, and with a `backend:` setting."""

import os
import subprocess
import sys

import pytest
from millpond._layout import PACKAGE

# Sets the backend before the import and after it, as applications do.
SCRIPT = """
import os
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "max_split_size_mb:128,backend:{backend}"
import millpond, torch
assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:128"
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:{backend}"
tensor = torch.empty(12800, dtype=torch.uint8, device="cuda")
print(torch.cuda.get_allocator_backend(), millpond.default_pool(0).statistics().live_bytes)
"""


def test_layer_ignores_backend_setting(run_python):
    output = run_python(SCRIPT.format(backend="cudaMallocAsync"), flags=[])
    assert "millpond 12800" in output


def test_interposer_serves_tensors_without_writable_cache(run_python):
    output = run_python(SCRIPT.format(backend="native"), flags=[], MILLPOND_CACHE="/dev/null/cache")
    assert "cudaMallocAsync 12800" in output
    assert output.count("serving torch through cudaMallocAsync") == 1
    assert "Set MILLPOND_CACHE" in output


@pytest.mark.parametrize("is_prebuilt", [True, False])
def test_prebuild_command_needs_compiler_only_once(is_prebuilt, run_python, tmp_path):
    script = "import runpy; runpy.run_module('millpond.torch', run_name='__main__')"
    variables = {} if is_prebuilt else {"MILLPOND_CACHE": str(tmp_path)}
    output = run_python(script, status=int(not is_prebuilt), CXX="no-such-compiler", **variables)
    assert output.rstrip().endswith(".so" if is_prebuilt else "set CXX.")


@pytest.mark.parametrize(
    ("message", "expected_count"), [("syntax error", 1), ("No space left on device", 2)]
)
def test_only_transient_compilation_failure_is_retried(message, expected_count, tmp_path):
    calls = tmp_path / "calls"
    compiler = tmp_path / "c++"
    compiler.write_text(f"#!/bin/sh\necho >> '{calls}'\necho {message} >&2\nexit 1\n")
    compiler.chmod(0o755)
    variables = {
        "CXX": str(compiler),
        "MILLPOND_CACHE": str(tmp_path),
        "PYTHONPATH": str(PACKAGE.parent),
    }

    def count_compilations(*arguments):
        command = [sys.executable, *arguments]
        result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert "does not compile" in result.stderr
        return len(calls.read_text())

    # What `millpond run` does before PyTorch loads.
    start_job = ("-c", "import millpond.torch; millpond.torch._select_backend()")
    assert count_compilations(*start_job) == 1
    assert count_compilations(*start_job) == expected_count
    assert count_compilations("-m", "millpond.torch") == expected_count + 1
    compiler.write_text(compiler.read_text() + "# Another release.\n")
    assert count_compilations(*start_job) == expected_count + 2


def test_job_runs_if_layer_cannot_be_loaded(run_python, tmp_path):
    compiler = tmp_path / "c++"
    compiler.write_text('#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done\necho > "$2"\n')
    compiler.chmod(0o755)
    script = "import torch; print(torch.empty(9, device='cuda').shape)"
    output = run_python(script, flags=[], CXX=str(compiler), MILLPOND_CACHE=str(tmp_path))
    assert "torch.Size([9])" in output
    assert output.count("torch uses its own allocator. Cannot load the PyTorch layer") == 1
