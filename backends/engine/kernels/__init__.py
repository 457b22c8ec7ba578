"""The operations between matmuls, in plain torch and fused with Triton."""
