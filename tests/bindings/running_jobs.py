"""Python processes on an emulated device that evaluate statements on request."""

import json
import subprocess
import sys

from programs import BUILD, run

MILLPOND = BUILD / "bin/millpond"
MIB, GIB = 1 << 20, 1 << 30

JOB_SOURCE = """
import ctypes, json, os, sys
import millpond
from millpond import _native
MIB, GIB = 1 << 20, 1 << 30
runtime = ctypes.CDLL("libcudart.so.13")

def try_allocate(pool, size):
    try:
        return pool.allocate(size)
    except millpond.OutOfMemoryError as error:
        return str(error)

def allocate_for_client(name, size):
    client, pointer = ctypes.c_uint(), ctypes.c_void_p()
    _native.name_client(name, client)
    _native.allocate_for(millpond.default_pool(0)._handle, size, None, client, pointer)

def get_memory_info():
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    assert runtime.cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total)) == 0
    return free.value, total.value

def cuda_malloc(size):
    pointer = ctypes.c_void_p()
    runtime.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(size))
    return pointer.value

def create_cublas_handle():
    return ctypes.CDLL("libcublas.so.13").cublasCreate_v2(ctypes.byref(ctypes.c_void_p())) == 0

for line in sys.stdin:
    result = None
    exec(json.loads(line))
    print(json.dumps(result), flush=True)
"""


class Job:
    def __init__(self, flags, environment):
        self.process = subprocess.Popen(
            [MILLPOND, "run", *flags, "--", sys.executable, "-c", JOB_SOURCE],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.pid = self.process.pid

    def start_statements(self, source):
        print(json.dumps(source), file=self.process.stdin, flush=True)

    def get_result(self):
        return json.loads(self.process.stdout.readline())

    def execute(self, source):
        """Returns the value that `source` assigns to `result`."""
        self.start_statements(source)
        return self.get_result()

    def evaluate(self, expression):
        return self.execute(f"result = {expression}")

    def list_pools(self):
        return json.loads(run(MILLPOND, "ps", "--json", self.pid))["pools"]

    def kill(self):
        self.process.kill()
        self.process.communicate()
