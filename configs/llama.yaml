# Llama 3.2, 1.2B parameters. It is gated: ask for access on its hub page, then run `hf auth login`.
model: meta-llama/Llama-3.2-1B-Instruct
max_model_len: 32k
