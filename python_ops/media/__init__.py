"""Bytes to frames or samples. Nothing here knows of rows, random draws or loaders."""
