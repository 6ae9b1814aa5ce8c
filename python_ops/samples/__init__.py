"""What a sample is, and how one is loaded, for every kind of data."""
