# DeepSeek-V3.1: 671B parameters, 38B active. Its FP8 weights take 650 GiB, so it needs eight 141 GB GPUs.
model: deepseek-ai/DeepSeek-V3.1
max_model_len: 32k
tensor_parallel: 8
