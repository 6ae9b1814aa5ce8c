"""Conversations: cuts, token channels and edits to their turns."""
