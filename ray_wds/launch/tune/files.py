"""Moves a folder between nodes that share no disk, a piece at a time."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_PIECE_BYTES = 64 << 20


class Piece(NamedTuple):
    name: str
    offset: int
    data: bytes | None  # None for a folder


def is_local(checkpoint: Any) -> bool:
    return checkpoint is not None and checkpoint.filesystem.type_name == "local"


def pieces(folder: str) -> Iterator[Piece]:
    yield Piece(".", 0, None)
    for path in sorted(Path(folder).rglob("*")):
        name = str(path.relative_to(folder))
        if path.is_dir():
            yield Piece(name, 0, None)
            continue
        with path.open("rb") as file:
            for offset in range(0, max(1, path.stat().st_size), _PIECE_BYTES):
                yield Piece(name, offset, file.read(_PIECE_BYTES))


def write_piece(folder: str, piece: Piece) -> None:
    path = os.path.join(folder, piece.name)
    if piece.data is None:
        os.makedirs(path, exist_ok=True)
        return
    with open(path, "ab" if piece.offset else "wb") as file:
        file.write(piece.data)
