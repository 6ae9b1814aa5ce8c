"""Batch memory, and helper processes that write into it."""
