# Qwen3, 0.6B parameters: runs on a CPU.
model: Qwen/Qwen3-0.6B
