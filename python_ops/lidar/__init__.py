"""Windows of range images from NPZ clips."""
