"""The framework adapters."""

NUMBA = """
import millpond.numba, numpy
from numba import cuda
millpond.numba.install()
"""


def test_numba_arrays_are_safe_on_any_stream_and_after_reset(run_script):
    script = """
for _ in range(2):
    streams = [cuda.stream() for _ in range(3)]
    for step in range(1, 41):
        array = cuda.device_array(step * 25 << 20, "uint8")
        array.gpu_data.memset(0, stream=streams[step % 3])
        del array
    retained = cuda.to_device(numpy.arange(9))
    assert retained.copy_to_host()[8] == 8
    assert millpond.clients()["numba"].live_bytes == retained.nbytes
    assert millpond.default_pool().statistics().peak_held_bytes < 2200 << 20
    del streams
    cuda.close()
"""
    peaks, _ = run_script(NUMBA + script, "numba")
    assert peaks["numba"] == 1000


def test_numba_sends_an_array_to_another_process(run_script):
    script = """
import multiprocessing
def read(handle):
    with handle as array:
        assert array.copy_to_host()[0] == 5
if __name__ == "__main__":
    array = cuda.to_device(numpy.arange(1 << 20))
    spawn = multiprocessing.get_context("spawn")
    child = spawn.Process(target=read, args=[array[5:].get_ipc_handle()])
    child.start()
    child.join()
    assert child.exitcode == 0
"""
    run_script(NUMBA + script, "numba")


def test_rmm(run_script):
    script = """
import millpond.rmm, rmm
resource = millpond.rmm.resource()
for step in range(1, 41):
    resource.deallocate(resource.allocate(step * 25 << 20), step * 25 << 20)
try:
    resource.allocate(1 << 40)
    raise SystemExit("Expected an out-of-memory error.")
except MemoryError as error:
    assert "request-beyond-card" in str(error), error
millpond.rmm.install()
assert isinstance(rmm.mr.get_per_device_resource(0), rmm.mr.CallbackMemoryResource)
assert not EXECUTES_KERNELS or rmm.DeviceBuffer.to_device(b"abc").tobytes() == b"abc"
"""
    peaks, _ = run_script(script, "rmm")
    assert peaks["rmm"] == 1000


ONNX = """
import millpond.onnxruntime, numpy, onnxruntime
from onnx import helper
nodes = [helper.make_node("Expand", ["x", "shape"], ["a"])]
nodes.append(helper.make_node("ReduceSum", ["a"], ["y"]))
value = helper.make_tensor_value_info
inputs = [value("x", 1, [1]), value("shape", 7, [2])]
graph = helper.make_graph(nodes, "graph", inputs, [value("y", 1, None)])
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
providers = [millpond.onnxruntime.provider()]
session = onnxruntime.InferenceSession(model.SerializeToString(), providers=providers)
def infer(size_mib):
    inputs = {"x": numpy.float32([3]), "shape": numpy.int64([size_mib, 1 << 18])}
    assert session.run(None, inputs)[0] > 3 or not EXECUTES_KERNELS
"""


def test_onnxruntime(run_script):
    peaks, _ = run_script(ONNX + "for step in range(1, 41): infer(step * 25)", "onnxruntime")
    assert 1000 <= peaks["onnxruntime"] < 2100


def test_two_frameworks_share_cache_under_one_limit(run_script):
    script = """
for _ in range(2):
    cuda.device_array(5 << 30, "uint8")
    infer(5 << 10)
assert millpond.default_pool().statistics().peak_held_bytes < 6 << 30
"""
    peaks, _ = run_script(ONNX + NUMBA + script, "onnxruntime", flags=["--options", "limit=8GiB"])
    assert round(peaks["numba"] / 1024) == round(peaks["onnxruntime"] / 1024) == 5


def test_cupy_supports_peer_access_and_ipc_export(run_script):
    script = """
import cupy
from cupy.cuda import runtime
first = cupy.empty(1 << 24, "uint8")
assert len(runtime.ipcGetMemHandle(first.data.ptr)) == 64
if runtime.getDeviceCount() > 1 and runtime.deviceCanAccessPeer(1, 0):
    with cupy.cuda.Device(1):
        second = cupy.empty(1 << 24, "uint8")
        runtime.memset(first.data.ptr, 7, first.nbytes)
        runtime.deviceSynchronize()
    assert first.get()[-1] == 7
"""
    peaks, _ = run_script(script, "cupy", "old", gpus=2)
    assert peaks["cupy"] == 16


def test_cupy_uses_its_own_pool_after_rdma_import(run_script, tmp_path):
    (tmp_path / "nixl").mkdir()
    (tmp_path / "nixl/_api.py").touch()
    script = """
import cupy
arrays = [cupy.empty(1 << 24, "uint8")]
assert cupy.get_default_memory_pool().used_bytes() == 0
import nixl._api
arrays.append(cupy.empty(1 << 24, "uint8"))
assert cupy.get_default_memory_pool().used_bytes() == 1 << 24
"""
    _, output = run_script(script, "cupy", "old")
    assert "cupy uses its own allocator from now on, because nixl" in output


def test_numba_and_cupy_arrays_survive_a_suspend(run_script):
    cupy_setup = "import cupy, millpond.cupy, numpy\nmillpond.cupy.install()\n"
    script = """
pool = millpond.default_pool(0)
with pool.tag("weights"):
    array = {to_device}(numpy.arange(1 << 20))
assert pool.suspend({{"": "leave"}}).copied_bytes == array.nbytes
assert pool.statistics().held_bytes == 0
pool.resume()
assert (array.{to_host}() == numpy.arange(1 << 20)).all()
"""
    run_script(NUMBA + script.format(to_device="cuda.to_device", to_host="copy_to_host"), "numba")
    run_script(cupy_setup + script.format(to_device="cupy.asarray", to_host="get"), "cupy", "old")


def test_onnxruntime_and_rmm_work_after_a_suspend(run_script):
    script = """
pool = millpond.default_pool(0)
assert pool.suspend().released_bytes >= 25 << 20
assert pool.statistics().held_bytes == 0
pool.resume()
"""
    run_script(f"{ONNX}infer(25){script}infer(25)", "onnxruntime")
    rmm_setup = "import millpond.rmm\nresource = millpond.rmm.resource()\n"
    rmm_setup += "pointer = resource.allocate(25 << 20)"
    run_script(f"{rmm_setup}{script}resource.deallocate(pointer, 25 << 20)", "rmm")
