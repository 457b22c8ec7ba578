"""Many requests in one go: on this machine's cards, or on a Ray cluster."""
