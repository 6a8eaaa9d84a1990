# Gemma 4 MoE: 25.8B parameters, for text and images. The weights take 48 GiB, so it needs an 80 GB GPU.
model: google/gemma-4-26B-A4B-it
max_model_len: 32k
