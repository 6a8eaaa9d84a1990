"""Writes a model as it runs: a folder that needs no setting, and a program that needs only torch."""
