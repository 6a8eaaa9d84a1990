"""Checks for a new architecture: parity with transformers, loading and warm-up."""

from model_executor.testing.check import check_model
from model_executor.testing.findings import CheckFailed, Finding

__all__ = ["CheckFailed", "Finding", "check_model"]
