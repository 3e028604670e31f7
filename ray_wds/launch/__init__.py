"""Where a loop runs: Ray Train, the Tune adapter, torchrun or plain Python."""
