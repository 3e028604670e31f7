"""What a field's extension says about its content. `pack` and `decode` both go by this."""

IMAGE_FORMATS = {  # by Pillow's names
    **dict.fromkeys(("jpg", "jpeg", "jpe", "jfif"), "JPEG"),
    **dict.fromkeys(("png", "apng"), "PNG"),
    **dict.fromkeys(("tif", "tiff"), "TIFF"),
    **dict.fromkeys(("ppm", "pgm", "pbm", "pnm"), "PPM"),
    **dict.fromkeys(("jp2", "j2k"), "JPEG2000"),
    **{name: name.upper() for name in ("webp", "avif", "gif", "bmp", "ico", "tga")},
}
INTEGERS = ("cls", "cls2", "index", "inx", "id")
TEXTS = ("txt", "text", "transcript")
JSON = ("json", "jsn")
MSGPACK = ("mp", "msg", "msgpack")
TENBIN = ("ten", "tb")
PICKLES = ("pkl", "pickle", "pyd")


def extension_of(field: str) -> tuple[str, bool]:
    """Return the extension that decides a field's type, and whether ".gz" follows it."""
    field = field.lower()
    return field.removesuffix(".gz").rpartition(".")[2], field.endswith(".gz")
