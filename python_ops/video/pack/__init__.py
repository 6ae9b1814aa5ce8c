"""Encoding videos again, for `pack video`."""
