"""Cutting long conversations into windows, and the turns that cross an edge."""
