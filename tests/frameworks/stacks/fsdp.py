"""One rank of FSDP2 on a transformer, with mixed precision and activation checkpointing."""

import os

import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
config = transformers.LlamaConfig(
    vocab_size=8192,
    hidden_size=512,
    intermediate_size=2048,
    num_hidden_layers=4,
    num_attention_heads=8,
)
model = transformers.LlamaForCausalLM(config)
model.activation_checkpointing_enable()
for module in (*model.model.layers, model):
    fully_shard(module, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.arange(4096, device="cuda").view(8, 512)
allocated_bytes = []
for _ in range(4):
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    allocated_bytes.append(torch.cuda.memory_allocated())
assert allocated_bytes[-1] == allocated_bytes[-2]
torch.distributed.destroy_process_group()
