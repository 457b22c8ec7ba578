"""Kills, shortages of memory, leaks, the cost of saving and a long history, through the real queue and worker."""
