"""Millpond as ONNX Runtime's allocator:

InferenceSession(model, providers=[millpond.onnxruntime.provider()])
"""

from ctypes import c_void_p

from . import _native

__all__ = ["provider"]

_HOOKS = ("gpu_external_alloc", "gpu_external_free", "gpu_external_empty_cache")


def provider(device_id: int = 0, **options: object) -> tuple[str, dict[str, object]]:
    """Returns a CUDA provider with `options` that allocates from the device's default pool."""
    if unsupported := {"user_compute_stream", "has_user_compute_stream"} & options.keys():
        raise ValueError(f"ONNX Runtime rejects {unsupported.pop()} with an external allocator.")
    hooks = (c_void_p * len(_HOOKS))()
    _native.read_onnxruntime_hooks(device_id, hooks)
    addresses = {name: str(address) for name, address in zip(_HOOKS, hooks, strict=True)}
    return "CUDAExecutionProvider", {"device_id": device_id, **options, **addresses}
