# GLM-4.7-Flash: 29.9B parameters, 3.9B active. The weights take 56 GiB, so it needs an 80 GB GPU.
model: zai-org/GLM-4.7-Flash
max_model_len: 32k
