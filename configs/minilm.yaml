# all-MiniLM-L6-v2, a BERT sentence embedder of 23M parameters: runs on a CPU.
model: sentence-transformers/all-MiniLM-L6-v2
