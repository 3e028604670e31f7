"""Spreads work on many shards over cores, threads and ranks."""
