"""Reads parts of a plain tar by byte range, with the offsets that were published beside it."""
