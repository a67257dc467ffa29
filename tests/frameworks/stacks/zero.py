"""One rank of DeepSpeed ZeRO, at the stage that ZERO_STAGE names."""

import os

import deepspeed
import torch
from deepspeed.runtime.zero import partitioned_param_coordinator

if "MILLPOND_EMULATED_CARD" in os.environ:
    # The emulated NCCL transfers no data, so ranks cannot compare their order of modules.
    partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda _values: None
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(6)))
config = {
    "train_micro_batch_size_per_gpu": 4096,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": int(os.environ["ZERO_STAGE"]), "overlap_comm": True},
}
optimizer = torch.optim.AdamW(model.parameters())
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for _ in range(4):
    inputs = torch.randn(4096, 2048, device=engine.device, dtype=torch.bfloat16)
    engine.backward(engine(inputs).float().square().mean())
    engine.step()
assert engine.global_steps == 4
assert torch.cuda.memory_stats()["num_alloc_retries"] == 0
torch.distributed.destroy_process_group()
