"""What `join` and `only` ask for, as plain data. `sides` finds the files; `joined` reads them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ray_wds.base.errors import ConfigError
from ray_wds.storage.locations import redact

Wanted = frozenset[str] | None  # the names of fields, in lower case; None means all
KEPT_BYTES = 1 << 30  # of one side's keys in a process, and of its files if the cache is off


class Join(NamedTuple):
    """One call of `join`. It follows `after` of a view's operations."""

    after: int
    patterns: tuple[str, ...]
    key: str
    fields: dict[str, str] | None  # from the new name to the side's
    missing: str
    options: dict[str, Any]  # in which the side differs from the source
    among: tuple[tuple[str, ...], ...] = ()  # the patterns of all parts, if the source has several

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.key, self.fields, self.missing

    def __str__(self) -> str:
        usual = {"key": "key", "fields": None, "missing": "raise"}
        given = {name: getattr(self, name) for name in usual if getattr(self, name) != usual[name]}
        arguments = "".join(f", {name}={value!r}" for name, value in given.items())
        return f"join({'::'.join(map(redact, self.patterns))!r}{arguments})"


class Only(NamedTuple):
    """One call of `only`."""

    after: int
    fields: tuple[str, ...]

    @property
    def identity(self) -> tuple[Any, ...]:
        return (self.fields,)

    def __str__(self) -> str:
        return f"only({', '.join(map(repr, self.fields))})"


def checked_names(what: str, names: Iterable[Any]) -> tuple[str, ...]:
    names = tuple(names)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ConfigError(f"{what} needs the names of fields, such as 'txt', not {names!r}.")
    return names


def checked_fields(fields: Any) -> dict[str, str] | None:
    """Return `join`'s argument as a dict."""
    if fields is None:
        return None
    listed = fields if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
    new = checked_names("fields=", listed)
    old = checked_names("fields=", fields.values()) if isinstance(fields, Mapping) else new
    for name in new:
        if is_reserved(name):
            raise ConfigError(f"The name {name} is reserved. Choose another: fields={{NEW: ...}}.")
    return dict(zip(new, old, strict=True))


def is_reserved(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def lowered(names: Iterable[str]) -> frozenset[str]:
    """Every sample has the reserved names, so they are left out."""
    return frozenset(name.lower() for name in names if not is_reserved(name))


def wanted_of_each(calls: Sequence[Join | Only], wanted: Wanted) -> list[Wanted]:
    """Return what is wanted of the source's own tars, and then of each side."""
    of_sides: list[Wanted] = []
    for call in reversed(calls):
        named = lowered(call.fields or ())
        if isinstance(call, Only):
            wanted = named if wanted is None else wanted & named
        elif wanted is None or not named:
            of_sides.append(wanted)
        else:
            of_sides.append(wanted & named)
            wanted = wanted if call.missing == "keep" else wanted - named  # they are replaced
    return [wanted, *reversed(of_sides)]
