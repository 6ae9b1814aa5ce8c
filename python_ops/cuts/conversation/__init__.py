"""A conversation and the time marks in its turns. All other duplex code builds on these."""
