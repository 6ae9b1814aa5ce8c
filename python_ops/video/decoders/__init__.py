"""The ways from a row's file to its frames, and the choice among them."""
