"""Processes, signals, locks, waits and temporary folders."""
