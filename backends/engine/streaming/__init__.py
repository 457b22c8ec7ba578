"""Moves blocks of weights to the device while it computes."""
