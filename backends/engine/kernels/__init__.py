"""The operations between matrix products, in plain torch and fused with Triton."""
