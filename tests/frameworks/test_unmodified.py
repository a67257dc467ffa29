"""Scripts that do not import Millpond. Their allocations sum to more than the device's memory."""


def test_tensorflow_and_keras(run_script):
    script = """
import keras, numpy, tensorflow as tf
assert tf.config.list_physical_devices("GPU")
for step in range(1, 41):
    with tf.device("GPU:0"):
        array = tf.zeros((step * 25, 512, 512)) + 1
    del array
layers = [keras.Input((64,)), keras.layers.Dense(256, "relu"), keras.layers.Dense(1)]
model = keras.Sequential(layers)
model.compile("sgd", "mse", jit_compile=False)
inputs = numpy.random.rand(256, 64)
losses = model.fit(inputs, inputs.mean(1), epochs=5, verbose=0).history["loss"]
assert not EXECUTES_KERNELS or losses[-1] < losses[0]
"""
    peaks, output = run_script(script, "tensorflow", "xla")
    assert 1000 <= peaks["tensorflow"] < 4000
    assert "bypassed" not in output


JAX = """
import jax, numpy
if not EXECUTES_KERNELS:
    jax._src.hardware_utils.has_visible_nvidia_gpu = lambda: True  # JAX checks /dev.
assert jax.default_backend() == "gpu"
for step in range(1, 41):
    array = jax.numpy.zeros((step * 25, 512, 512), "float32").block_until_ready()
    assert not EXECUTES_KERNELS or (array + 1)[0, 0, 0] == 1
    del array
"""


def test_jax(run_script):
    peaks, output = run_script(JAX, "jax", "xla", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")
    assert 1000 <= peaks["jax"] < 4000
    assert "bypassed" not in output


def test_jax_with_its_own_pool_is_reported(run_script):
    variables = {"XLA_PYTHON_CLIENT_ALLOCATOR": "bfc", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
    _, output = run_script(JAX.replace("41", "9"), "jax", "xla", **variables)
    assert "Set XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async" in output


def test_mxnet(run_script):
    script = """
import mxnet as mx
for step in range(1, 41):
    array = mx.nd.ones((step * 25, 512, 512), mx.gpu(0))
    array.wait_to_read()
    del array
mx.nd.waitall()
"""
    peaks, output = run_script(script, "mxnet", "old")
    assert 1000 <= peaks["mxnet"] < 4000
    assert "bypassed" not in output


def test_cupy(run_script):
    script = """
import cupy
for step in range(1, 41):
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.zeros((step * 25, 512, 512), "float32")
        assert not EXECUTES_KERNELS or (array + 1)[0, 0, 0] == 1
    del array
assert cupy.get_default_memory_pool().total_bytes() == 0
try:
    cupy.empty(1 << 40)
    raise SystemExit("Expected an out-of-memory error.")
except cupy.cuda.memory.OutOfMemoryError as error:
    assert "request-beyond-card" in str(error), error
"""
    peaks, _ = run_script(script, "cupy", "old")
    assert 1000 <= peaks["cupy"] < 4000


def test_numba(run_script):
    script = """
from numba import cuda
import numpy
for step in range(1, 41):
    array = cuda.device_array((step * 25, 512, 512), "float32")
    del array
assert cuda.to_device(numpy.arange(9)).copy_to_host()[8] == 8
"""
    peaks, _ = run_script(script, "numba")
    assert 1000 <= max(peaks.values()) < 8000
