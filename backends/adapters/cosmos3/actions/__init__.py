"""Cosmos 3 as a world model: actions to a video, a video to its actions, or both from one picture."""
