"""Two-party conversations as audio and a token channel for each role."""
