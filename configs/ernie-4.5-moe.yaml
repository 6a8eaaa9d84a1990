# ERNIE 4.5 MoE: 21.8B parameters, 3.4B active. The weights take 41 GiB, so it needs a GPU of 48 GB or more.
model: baidu/ERNIE-4.5-21B-A3B-PT
max_model_len: 32k
