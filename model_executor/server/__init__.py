"""The OpenAI-compatible server. Only `hosting` and what it imports need FastAPI and uvicorn."""
