"""The loader for speech recognition."""
