"""Trains and scores the starter model. See docs/reference/starter.md."""
