"""Trains and scores the starter model. See docs/starter.md."""
