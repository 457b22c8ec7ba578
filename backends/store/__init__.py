"""What is kept on this machine: downloads, added folders, preferences, presets and timings."""
