"""Cosmos Transfer 2.5 at full size, beside the stock models."""
