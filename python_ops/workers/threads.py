"""What marks the threads of a loader."""

THREAD_NAME = "dali-pipelines"
"""The names of all our threads begin with this."""
