"""The video data set and its transform."""
