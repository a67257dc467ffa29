"""vLLM's engine with random weights: memory profiling, graph capture, generation and sleep mode."""

import os

import pynvml
import transformers
import vllm
from vllm.distributed.device_communicators import cuda_wrapper
from vllm.v1.worker.gpu.async_utils import AsyncOutput

GIB = 1 << 30
IS_EMULATED = "MILLPOND_EMULATED_CARD" in os.environ


if IS_EMULATED:
    # vLLM would select the runtime of PyTorch's wheel, which is loaded beside the emulator's.
    cuda_wrapper.find_loaded_library = lambda _name: "libcudart.so.13"
    # vLLM's warm-up frees outputs that its copy stream still reads. The emulator reports that race
    # under PyTorch's own allocator too.
    AsyncOutput.__del__ = lambda output: output.copy_event.synchronize()

pynvml.nvmlInit()
device = pynvml.nvmlDeviceGetHandleByIndex(0)


def read_used_bytes():
    return pynvml.nvmlDeviceGetMemoryInfo(device).used


if __name__ == "__main__":
    transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=8192,
        hidden_size=512,
        intermediate_size=2048,
        num_hidden_layers=2,
        num_attention_heads=8,
    ).save_pretrained("model")
    engine = vllm.LLM(
        "./model",
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=512,
        max_num_seqs=8,
        gpu_memory_utilization=0.5,
        enable_sleep_mode=True,
        kernel_config={"enable_jit_warmup": False},
        tensor_parallel_size=int(os.environ["RANK_COUNT"]),
        compilation_config={
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": [1, 8],
        },
    )
    total_bytes = pynvml.nvmlDeviceGetMemoryInfo(device).total
    assert abs(read_used_bytes() - total_bytes / 2) < GIB
    engine.sleep()
    assert read_used_bytes() < 2 * GIB
    engine.wake_up()
    assert abs(read_used_bytes() - total_bytes / 2) < GIB
    # A request ends by a count that a kernel computes.
    if not IS_EMULATED:
        parameters = vllm.SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
        outputs = engine.generate({"prompt_token_ids": [1, 2, 3]}, parameters, use_tqdm=False)
        assert len(outputs[0].outputs[0].token_ids) == 4
