# The full-size shape with random weights, for `model-executor bench`.
model: ./glm-4.7-flash
weights: random
max_model_len: 32768
max_num_seqs: 256
