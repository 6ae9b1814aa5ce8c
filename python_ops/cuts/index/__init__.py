"""The cached table of a source's conversations, windows and texts."""
