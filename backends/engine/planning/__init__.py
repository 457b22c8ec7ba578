"""Decides what goes where, with plain numbers. Nothing here imports torch."""
