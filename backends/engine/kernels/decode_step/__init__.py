"""The kernels of one step of token-by-token decoding."""
