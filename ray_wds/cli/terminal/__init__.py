"""What moves in a terminal: a progress bar, and the table of a running sweep."""
