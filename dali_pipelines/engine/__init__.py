"""Epochs, ranks, resume, prefetch, bad samples and shutdown, for every loader."""
