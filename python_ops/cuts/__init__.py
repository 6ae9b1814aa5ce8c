"""Lhotse cuts as conversations: their index, their windows, their audio and their arrays."""
