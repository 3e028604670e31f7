"""A run's state, as named parts that a checkpoint stores and restores."""

from typing import Any, Protocol, TypeVar

from ray_wds.base.errors import ConfigError
from ray_wds.training.errors import CheckpointError
from ray_wds.training.state import checkpoint
from ray_wds.training.state.checkpoint import CheckpointFile


class Part(Protocol):
    """Anything with a state. Its `load_state_dict` may refuse one that does not fit."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


P = TypeVar("P", bound=Part)


class RunState:
    """The parts of a run, and the checkpoint that it resumes from, if any."""

    def __init__(self, file: CheckpointFile | None) -> None:
        self._origin = file.origin if file else None
        self._saved = file.parts() if file else None
        self._parts: dict[str, Part] = {}
        self._optional: set[str] = set()

    def add(self, name: str, part: P, optional: bool = False) -> P:
        """Put a part into every checkpoint. If the run resumes, restore the part now.

        An optional part is left out while its state is empty, and gets that if it was left out.
        """
        if optional:
            self._optional.add(name)
        self._parts[name] = part
        if self._saved is None:
            return part
        state = self._saved.pop(name, {}) if optional else self.take_saved(name)
        try:
            part.load_state_dict(state)
        except CheckpointError as error:
            raise CheckpointError(f"Cannot resume from {self._origin}: {error}.") from None
        except ConfigError as error:
            raise CheckpointError(
                f"Cannot resume from {self._origin}. {error} "
                "To start from its weights alone, use init_from under another name."
            ) from None
        return part

    def take_saved(self, name: str) -> dict[str, Any]:
        """Return an entry of the checkpoint, and let go of it. It is empty for a new run."""
        if self._saved is None:
            return {}
        if name not in self._saved:
            raise CheckpointError(f"{self._origin} is damaged: it lacks its {name}.")
        return self._saved.pop(name)

    def drop_the_rest(self) -> None:
        """Let go of what no part has taken, such as an average that is no longer kept."""
        if self._saved is not None:
            self._saved.clear()

    def write(self, path: str, **entries: dict[str, Any]) -> None:
        """Write a checkpoint of all parts, with further entries that are only a record."""
        states = {name: part.state_dict() for name, part in self._parts.items()}
        kept = {
            name: state for name, state in states.items() if state or name not in self._optional
        }
        checkpoint.write(path, kept | entries)
