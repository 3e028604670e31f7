"""Image decoders, each for the files on which it is the fastest."""
