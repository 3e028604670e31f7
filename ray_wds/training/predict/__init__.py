"""Runs a trained model over shards, into a Parquet table."""
