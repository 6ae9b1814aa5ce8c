"""`dali-pipelines doctor`."""
