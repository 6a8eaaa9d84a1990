# ERNIE 4.5 VL: 29.4B parameters, with experts for text and for images. The weights take 55 GiB: an 80 GB GPU.
model: baidu/ERNIE-4.5-VL-28B-A3B-PT
max_model_len: 32k
