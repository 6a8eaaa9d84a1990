# A trained mixture of experts that runs on a CPU: 1.3B parameters, 0.4B active, a 2.7 GB download.
model: ibm-granite/granite-3.1-1b-a400m-instruct
max_num_seqs: 32  # warm-up runs the largest batch, which takes seconds on a CPU; raise it for batch jobs on a GPU
sampling: {temperature: 0.6, max_new_tokens: 1024}
