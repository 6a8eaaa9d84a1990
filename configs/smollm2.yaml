# The Llama architecture at 135M parameters: a 270 MB download that runs anywhere.
model: HuggingFaceTB/SmolLM2-135M-Instruct
sampling: {temperature: 0.2, max_new_tokens: 1024}
