"""A loss over the whole global batch, such as a contrastive one, with its exact gradient.

Every rank gets all ranks' encodings, and differentiates the loss by them. Each pass then sends its
own rows of that gradient back through the model.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ray_wds.base.errors import ConfigError
from ray_wds.base.seeding import seed_step
from ray_wds.base.tensors import map_tensors
from ray_wds.loader.loader import BatchInfo
from ray_wds.training.group import Group
from ray_wds.training.learner import Learner
from ray_wds.training.modes import buffers_kept
from ray_wds.training.objective import BatchResult, MicroBatch, Objective, in_full_precision

Encoded = tuple[torch.Tensor, ...]
Parameters = list[nn.Parameter]
_ENCODING, _LOSS = 1, 2  # the parts of a step that are seeded apart


class GlobalObjective(Objective):
    """`global_loss(*tensors)` of what `encode(model, batch)` gives on all ranks, in float32."""

    def __init__(self, encode: Callable[..., Any], group: Group, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._encode, self.group = encode, group

    def __call__(self, model: nn.Module, batch: Any, samples: int) -> BatchResult:
        """Run a step of one pass, on a batch whose size is not known."""
        encoded = self.encode(model, batch)
        rows = max((len(tensor) for tensor in encoded if tensor.ndim), default=1)
        of_loss = list(self.loss.trained_parameters(model).values())
        gradient = Gradient(self, of_loss, GlobalBatch([encoded], [rows], self.group))
        return gradient.through(0, encoded)

    def eval_steps(
        self, model: nn.Module, passes: list[MicroBatch], with_output: bool, in_step: bool
    ) -> Iterator[tuple[BatchResult, int]]:
        """Rank 0 scores the whole step."""
        encoded = [self.encode(model, each.batch) for each in passes]
        batch = GlobalBatch(encoded, [each.samples for each in passes], self.group)
        if batch.samples and self.group.is_first:
            yield self.result(batch), batch.samples

    def probe(self, model: nn.Module, batch: Any) -> None:
        self.encode(model, batch)

    def encode(self, model: nn.Module, batch: Any) -> Encoded:
        with self._autocast:
            encoded = self._encode(model, self._arranged(batch))
        is_tuple = isinstance(encoded, tuple | list)
        if not (is_tuple and all(map(torch.is_tensor, encoded))):
            kinds = tuple(type(t).__name__ for t in encoded) if is_tuple else type(encoded).__name__
            raise ConfigError(f"encode must return a tuple of tensors, not {kinds}.")
        return tuple(map(in_full_precision, encoded))

    def result(self, batch: "GlobalBatch") -> BatchResult:
        returned = self._as_dict(self.loss.function(*batch.tensors))
        result = self._result_of(returned, batch.samples)
        return result._replace(output=returned.get("output"), target=returned.get("target"))


class GlobalBatch:
    """The encodings of all ranks' passes, joined. Every rank makes it together.

    Rows are laid end to end. Of a tensor without dimensions, it is the mean over the samples.

    Args:
        sizes: The samples in each of this rank's passes; 0 for a stand-in.
    """

    def __init__(self, encoded: list[Encoded], sizes: list[int], group: Group) -> None:
        own = [(n, [t.shape for t in each]) for n, each in zip(sizes, encoded, strict=True)]
        everyones = group.everyones(own)
        passes = [each for each in itertools.chain(*everyones) if each[0]]
        self.samples = sum(size for size, _ in passes)
        if not passes:  # Every sample was bad. The stand-ins run, so that no rank waits.
            self.tensors = [tensor.detach() for tensor in encoded[0]]
            self._rows = [slice(0, 0)] * len(sizes)
            return
        _check_shapes(passes)
        before = sum(size for size, _ in itertools.chain(*everyones[: group.rank]))
        edges = itertools.accumulate(sizes, initial=before)
        self._rows = [slice(*pair) for pair in itertools.pairwise(edges)]
        self.tensors = [
            self._joined(parts, shape, group)
            for parts, shape in zip(zip(*encoded, strict=True), passes[0][1], strict=True)
        ]

    def share(self, number: int) -> float:
        """Return the part of the samples that one of this rank's passes holds."""
        rows = self._rows[number]
        return (rows.stop - rows.start) / max(1, self.samples)

    def part_of(self, number: int, gradient: torch.Tensor) -> torch.Tensor | float:
        """Return a pass's part of the gradient by one of `tensors`."""
        share = self.share(number)
        return gradient[self._rows[number]] if gradient.ndim and share else gradient.sum() * share

    def _joined(self, parts: Encoded, shape: torch.Size, group: Group) -> torch.Tensor:
        """Each rank adds its own to zeros, which needs no padding where the shares are uneven."""
        dtype = parts[0].dtype
        if shape:
            kind = torch.uint8 if dtype is torch.bool else dtype
            joined = torch.zeros((self.samples, *shape[1:]), dtype=kind, device=group.device)
        else:
            joined = torch.zeros((), dtype=torch.float64, device=group.device)
        for part, rows in zip(parts, self._rows, strict=True):
            if rows.stop > rows.start and shape:
                joined[rows] = part.detach()
            elif rows.stop > rows.start:
                joined += part.detach().double() * (rows.stop - rows.start)
        group.add_up(joined)
        return (joined if shape else joined / self.samples).to(dtype)


def _check_shapes(passes: list[tuple[int, list[torch.Size]]]) -> None:
    first = passes[0][1]
    for samples, shapes in passes:
        if shapes != [(samples, *shape[1:]) if shape else () for shape in first]:
            raise ConfigError(
                f"For {samples} samples, encode returned the shapes {list(map(list, shapes))}. "
                "Each tensor needs a row for each sample, of the same shape in every pass, or no "
                "dimensions."
            )


class Gradient:
    """A global batch's loss, differentiated by the encodings and by the loss's own parameters."""

    def __init__(self, objective: GlobalObjective, of_loss: Parameters, batch: GlobalBatch) -> None:
        self._batch, self._of_loss = batch, of_loss
        leaves = [tensor.requires_grad_() for tensor in batch.tensors if tensor.is_floating_point()]
        self.result = objective.result(batch)
        self.counts = bool(batch.samples and self.result.counted)
        if not self.result.loss.requires_grad or self.result.loss.numel() != 1:
            raise ConfigError("global_loss must return one mean, which depends on its tensors.")
        self._gradients = torch.autograd.grad(self.result.loss, leaves + of_loss, allow_unused=True)

    def through(self, number: int, encoded: Encoded) -> BatchResult:
        """Return a sum whose gradient is what a pass adds to the loss's. Its count is 1, or 0."""
        batch, floats = self._batch, [tensor for tensor in encoded if tensor.is_floating_point()]
        share, terms = batch.share(number), []
        for i, gradient in enumerate(self._gradients):
            if gradient is not None and i < len(floats):
                terms.append((floats[i] * batch.part_of(number, gradient)).sum())
            elif gradient is not None:
                terms.append((self._of_loss[i - len(floats)] * gradient).sum() * share)
        return BatchResult(functools.reduce(torch.add, terms), int(self.counts and share > 0), {})


class GlobalLearner(Learner):
    """With several passes, each runs twice: first without gradients, and with the same draws."""

    objective: GlobalObjective

    def _accumulate(self, step: int, batches: list[Any], info: BatchInfo) -> list[BatchResult]:
        group, objective, sizes = self.group, self.objective, info.micro_batch_members
        batches = list(map(self.batch_transform, batches))
        seed = functools.partial(seed_step, self.seed, step, device=group.device)
        found: list[Gradient] = []

        def differentiate(encoded: list[Encoded]) -> None:
            seed(rank=0, part=_LOSS)
            batch = GlobalBatch(encoded, sizes, group)
            found.append(Gradient(objective, list(self._of_loss.values()), batch))

        def compute(model: nn.Module, batch: Any, number: int) -> BatchResult:
            encoded = objective.encode(model, batch)
            if not found:
                differentiate([encoded])
            return found[0].through(number, encoded)

        if len(batches) > 1:
            seed(rank=group.rank, part=_ENCODING)
            with torch.no_grad(), buffers_kept(self.model), self.strategy.gathered():
                encoded = list(map(self._encoded, batches, info.micro_batch_samples))
            differentiate(encoded)
        seed(rank=group.rank, part=_ENCODING)
        for i, samples in enumerate(info.micro_batch_samples):
            with self.strategy.syncing(i == len(batches) - 1), self._guards(samples):
                result = self._forward(compute, batches[i], i)
                self._backward(result.loss, result.counted, divisor=1)
        return [found[0].result] if group.is_first and found[0].counts else []

    def _encoded(self, batch: Any, samples: int) -> Encoded:
        """It takes copies, since `encode` may change the batch, or return a gathered parameter."""
        with self._guards(samples):
            encoded = self.objective.encode(self.model, map_tensors(torch.clone, batch))
        return tuple(map(torch.clone, encoded))
