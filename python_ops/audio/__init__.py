"""Reading, resampling and degrading audio."""
