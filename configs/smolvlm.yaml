# A trained vision model that runs on a CPU: 256M parameters, a 510 MB download.
model: HuggingFaceTB/SmolVLM-256M-Instruct
# An image becomes up to four tiles of 512 x 512 and one overview. `auto` allows sixteen: finer, and 3 times the work.
max_pixels: 1048576
sampling: {temperature: 0, max_new_tokens: 512}
