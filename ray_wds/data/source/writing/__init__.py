"""Writes shards and their index."""
