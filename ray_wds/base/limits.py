"""Bounds on what input can make us do. All lie far above real use; docs/data.md lists them."""

MAX_SHARDS = 5_000_000  # in one pattern
MAX_HEADER_BYTES = 1 << 20  # a PAX header or a GNU long name
MAX_MEMBER_BYTES = 2_000_000_000  # one pread returns a little under 2 GiB at most
MAX_END_PADDING_BYTES = 4 << 20  # zeros after the last member
MAX_COUNTS_FILE_BYTES = 1 << 30
MAX_NESTED_INDEXES = 10_000  # files that one wids index includes, at any depth
MAX_INDEX_DEPTH = 16
MAX_VIEW_FILE_BYTES = 64 << 30
MAX_CONDITION_CHARACTERS = 10_000
MAX_CONDITION_DEPTH = 50
MAX_IMAGE_PIXELS = 150_000_000
MAX_ORIENTATION_TEXT_BYTES = 16 << 20  # of a PNG's EXIF or XMP text; the rest is not unpacked

# Compressed data may unpack to this many times its size, or to the free allowance if larger.
MAX_UNPACK_RATIO = 500
FREE_UNPACK_BYTES = 128 << 20
