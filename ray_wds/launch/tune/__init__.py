"""The Tune adapter, which makes a group of torch workers one Tune trial."""
