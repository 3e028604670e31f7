"""From raw samples to a batch: decoding, transforms and collating."""
