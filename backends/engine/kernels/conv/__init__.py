"""3x3 convolutions of few channels, which cuDNN would follow with a pass over memory for each small operation."""
