"""Reads flags and config files."""
