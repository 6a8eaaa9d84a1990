"""The OpenAI-compatible server. Only `hosting` and what it imports need Starlette and uvicorn."""
