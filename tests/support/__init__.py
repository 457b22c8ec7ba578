"""Builders for tiny checkpoints in the real formats. The benchmarks use them at full size."""
