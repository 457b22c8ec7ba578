"""What release 0.1 (commit 5e1d7cc) stored and promised. `freeze.py` made `stored.zip` with that release's code."""
