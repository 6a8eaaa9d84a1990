# Qwen3-Embedding, 0.6B parameters. A query needs its instruction in front: see docs/pooling.md.
model: Qwen/Qwen3-Embedding-0.6B
runner: pooling
