"""Brings remote data ahead of the loop: as whole shards, or as blocks by byte range."""
