"""Noise, rooms, microphones and codecs that degrade speech."""
