"""The duplex speech loader and its graph."""
