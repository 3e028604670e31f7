"""One optimizer step: the model, the loss, the optimizer and its learning rate."""
