"""The command line, and the set-up at first start."""
