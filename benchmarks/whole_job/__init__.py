"""Whole jobs, each in a new process, cold and warm."""
