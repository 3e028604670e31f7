"""The training loop and its parts. It is handed a device and a way to report; it knows no Ray."""
