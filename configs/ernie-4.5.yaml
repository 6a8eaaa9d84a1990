# ERNIE 4.5, dense, 0.36B parameters: runs on a CPU.
model: baidu/ERNIE-4.5-0.3B-PT
max_model_len: 32k
