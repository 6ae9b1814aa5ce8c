"""The command line. Torch and DALI load only once a command needs them."""
