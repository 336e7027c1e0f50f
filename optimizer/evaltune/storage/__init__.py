"""Where runs are kept: a local folder, or a URL with a local copy of the runs at work."""
