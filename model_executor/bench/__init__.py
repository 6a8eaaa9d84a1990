"""Benchmarks: fixed workloads, their floors, the accuracy check that makes a time count, and the tile tuner."""
