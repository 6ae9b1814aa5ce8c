"""`dali-pipelines preview`."""
