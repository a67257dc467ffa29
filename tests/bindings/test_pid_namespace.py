"""Shares a block with a process in another PID namespace."""

import subprocess
import sys

import pytest
from programs import BUILD, run

UNSHARE = ["unshare", "--pid", "--fork"]
SCRIPT = f"""
import ctypes, os, subprocess, sys
library = ctypes.CDLL("{BUILD}/lib/libmillpond.so")
pool, block, mapping = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
assert library.millpond_default_pool(0, ctypes.byref(pool)) == 0
if len(sys.argv) == 1:
    ticket = ctypes.create_string_buffer(128)
    assert library.millpond_allocate(pool, ctypes.c_size_t(4 << 20), None, ctypes.byref(block)) == 0
    assert library.millpond_export(pool, block, ticket) == 0
    subprocess.run([*{UNSHARE}, sys.executable, __file__, ticket.value], check=True)
else:
    ticket = sys.argv[1].encode()
    status = library.millpond_import(pool, ticket, ctypes.byref(block), ctypes.byref(mapping))
    print("pid", os.getpid(), "status", status)
"""


def test_import_succeeds_in_another_pid_namespace(tmp_path):
    if subprocess.run([*UNSHARE, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("Creating a PID namespace is not permitted.")
    script = tmp_path / "share.py"
    script.write_text(SCRIPT)
    flags = ["--emulate", "16GiB", "--without-millpond"]
    output = run(BUILD / "bin/millpond", "run", *flags, "--", sys.executable, script)
    assert "pid 1 status 0" in output
