"""`dali-pipelines check`."""
