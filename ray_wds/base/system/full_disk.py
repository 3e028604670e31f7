"""Recognises a full disk behind the errors of other libraries, and says which disk it is."""

import errno
import os
import tempfile

_CODES = (errno.ENOSPC, errno.EDQUOT)


def os_error_behind(error: BaseException | None) -> OSError | None:
    """Return the error itself, or else the `OSError` that led to it."""
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error


def is_full(error: BaseException) -> bool:
    """Tell whether a write failed for lack of space. Ray and pyarrow may keep only the text."""
    cause = os_error_behind(error)
    if cause is not None and cause.errno in _CODES:
        return True
    return any(os.strerror(code) in str(error) for code in _CODES)


def storage_is_full(folder: object) -> str:
    return (
        f"Cannot write to {folder}: the disk is full (no space left, or over quota). "
        "Free some space, then continue under the same name."
    )


def temporary_folder_is_full(folder: str | None = None, variable: str = "TMPDIR") -> str:
    return (
        f"The temporary folder {folder or tempfile.gettempdir()} is full (no space left, or over "
        f"quota). Free some space, or set {variable} to a larger disk."
    )
