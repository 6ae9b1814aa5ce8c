"""Throughput and peak GPU memory of each loader beside its peers: `python -m benchmarks.gpu`."""
