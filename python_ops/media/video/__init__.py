"""Video files as packets, frame times and pixels."""
