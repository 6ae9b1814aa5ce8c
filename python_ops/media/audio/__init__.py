"""Audio files and the sound tracks of videos, as samples."""
