# Qwen2.5, 0.5B parameters: runs on a CPU.
model: Qwen/Qwen2.5-0.5B-Instruct
