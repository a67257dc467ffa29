"""Transformers' Trainer, whose batch size Accelerate reduces until a step fits."""

import torch
import transformers

torch.cuda.set_per_process_memory_fraction(2**31 / torch.cuda.mem_get_info()[1])
config = transformers.GPT2Config(n_layer=2, n_embd=256, n_head=4)
tokens = torch.arange(256)
arguments = transformers.TrainingArguments(
    output_dir="output",
    per_device_train_batch_size=16,
    auto_find_batch_size=True,
    max_steps=4,
    bf16=True,
    save_strategy="no",
    skip_memory_metrics=False,
    disable_tqdm=True,
)
arguments._n_gpu = 1
trainer = transformers.Trainer(
    transformers.GPT2LMHeadModel(config),
    arguments,
    train_dataset=[{"input_ids": tokens, "labels": tokens}] * 64,
)
result = trainer.train()
assert result.global_step == 4
assert 1 < trainer._train_batch_size < 16
assert 2**30 < result.metrics["train_mem_gpu_peaked_delta"] < 2**31
