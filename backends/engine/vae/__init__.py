"""A causal video autoencoder, run exactly, frame by frame, in bounded memory."""
