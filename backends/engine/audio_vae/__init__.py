"""The Oobleck decoder, which turns sound latents into a waveform."""
