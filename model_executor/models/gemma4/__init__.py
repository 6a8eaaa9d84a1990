"""Gemma 4: the model, its tower and its processor."""

from model_executor.models.gemma4 import model  # noqa: F401
