"""Two-party conversations: from Lhotse cuts to audio and a token channel for each role."""
