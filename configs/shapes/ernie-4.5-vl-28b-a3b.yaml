# The full-size shape with random weights, for `model-executor bench`.
model: ./ernie-4.5-vl-28b-a3b
weights: random
max_model_len: 32768
max_num_seqs: 256
