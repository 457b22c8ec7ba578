"""Dequantization of packed weights."""
