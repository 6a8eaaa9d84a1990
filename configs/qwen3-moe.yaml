# Qwen3 MoE: 30.5B parameters, 3.4B active. The weights take 57 GiB, so it needs an 80 GB GPU.
model: Qwen/Qwen3-30B-A3B
max_model_len: 32k
