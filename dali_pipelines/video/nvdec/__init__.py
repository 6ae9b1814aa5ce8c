"""Decoding in DALI's graphs, which on a GPU is NVDEC."""
