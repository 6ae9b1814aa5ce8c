"""The duplex speech loader."""
