"""What people touch: set-up, the command line and the page."""
