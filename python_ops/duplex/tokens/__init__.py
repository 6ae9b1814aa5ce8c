"""A conversation's text as two channels of tokens on the audio's time grid."""
