"""`dali-pipelines pack`."""
