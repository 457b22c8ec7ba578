"""Matrix multiplication in low precision."""
