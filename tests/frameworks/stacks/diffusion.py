"""A Diffusers pipeline, with and without offloading its model to the host between calls."""

import diffusers
import torch

unet = diffusers.UNet2DModel(sample_size=128, block_out_channels=(64, 128, 128, 128))
pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).to("cuda")
pipeline.set_progress_bar_config(disable=True)
assert pipeline(batch_size=8, num_inference_steps=3, output_type="np").images.shape[0] == 8
resident_bytes = torch.cuda.memory_allocated()

pipeline.enable_sequential_cpu_offload()
assert torch.cuda.memory_allocated() < resident_bytes - 4 * unet.num_parameters() * 0.9
assert pipeline(batch_size=8, num_inference_steps=3, output_type="np").images.shape[0] == 8
