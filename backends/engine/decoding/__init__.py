"""Token-by-token decoding: the key-value cache, the kernels of one step, and sampling."""
