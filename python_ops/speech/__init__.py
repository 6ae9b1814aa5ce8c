"""Utterances with their transcripts, for speech recognition."""
