"""Checkpoints: their files, their tokenizers, and the one loader that fills every model."""
