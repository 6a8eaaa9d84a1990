# Gemma 4, dense: 31.3B parameters, for text and images. The weights take 58 GiB, so it needs an 80 GB GPU.
model: google/gemma-4-31B-it
max_model_len: 32k
