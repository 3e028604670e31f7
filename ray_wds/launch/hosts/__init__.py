"""What gives the training loop a device and a folder: Ray Train, Tune or plain Python."""
