"""Norms, RoPE, gates and activations."""
