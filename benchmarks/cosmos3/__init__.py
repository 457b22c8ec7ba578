"""Cosmos 3 Nano at full size, beside the stock pipeline."""
