"""Video to video with Cosmos 3. The controls' latents join the sequence, so it needs no further network."""
