"""The step function: from a model and a batch to a loss, a count and named sums."""

import contextlib
import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ray_wds.base.errors import ConfigError
from ray_wds.base.tensors import Clips, map_tensors, tensors_in
from ray_wds.training.losses import Loss, TokenCounter

Count = float | torch.Tensor  # a tensor is float64, and stays on its device
Context = contextlib.AbstractContextManager[Any]
Keys = list[tuple[str, str]]  # each sample's key and shard

_TOP = 5
_NOT_MEANS = ("loss", "count", "output", "target")  # in what `compute_loss` returns


class Sum(NamedTuple):
    """A metric's sum, and how many things it is over."""

    total: torch.Tensor | float
    over: Count


class BatchResult(NamedTuple):
    """What a forward pass yields. Its tensors stay on the device, so that no step waits for it."""

    loss: torch.Tensor  # a mean
    counted: Count  # what the loss is the mean over
    sums: dict[str, Sum]
    # These are for the user's metrics and for predictions.
    output: Any = None
    target: Any = None
    targets: Count = 0  # `counted`, without class weights
    is_models_own: bool = True  # whether `output` is what the model returned


class MicroBatch(NamedTuple):
    """What one forward pass of an evaluation gets."""

    batch: Any
    samples: int  # 0 for a stand-in
    keys: Keys  # if the loader is `with_keys`


class Objective(ABC):
    """Runs a model on a batch, and computes its loss and metrics."""

    validates_more = False  # whether `eval_step` also gives metrics that training does without

    def __init__(self, loss: Loss, autocast: Context, channels_last: bool) -> None:
        self.loss, self._autocast, self._channels_last = loss, autocast, channels_last

    @abstractmethod
    def __call__(self, model: nn.Module, batch: Any, samples: int) -> BatchResult:
        """Run a training batch that holds this many samples."""

    def eval_step(self, model: nn.Module, batch: Any, samples: int) -> BatchResult:
        """Run a batch for validation, and keep its output and target."""
        return self(model, batch, samples)

    def eval_steps(
        self, model: nn.Module, passes: list[MicroBatch], with_output: bool, in_step: bool
    ) -> Iterator[tuple[BatchResult, int]]:
        """Yield a step's results with their samples. Stand-ins run only to stay `in_step`."""
        run = self.eval_step if with_output or self.validates_more else self
        for batch, samples, _ in passes:
            if samples:
                yield run(model, batch, samples), samples
            elif in_step:
                self(model, batch, 1)

    def counts_samples(self, batch: Any) -> bool:
        """Tell whether the count is sure to be the samples. All ranks give the same answer."""
        return False

    def probe(self, model: nn.Module, batch: Any) -> None:
        """Run the model once, so that its lazy layers take their sizes."""
        self(model, batch, 1)

    def _arranged(self, inputs: Any) -> Any:
        return map_tensors(_as_channels_last, inputs) if self._channels_last else inputs

    def _as_dict(self, returned: Any) -> Mapping[str, Any]:
        """Read what the user's function has returned: a loss, or a dict with one."""
        if not isinstance(returned, Mapping):
            return {"loss": returned}
        if "loss" not in returned:
            raise ConfigError(f"{self.loss.key} returned {list(returned)}, without a 'loss'.")
        return returned

    def _result_of(self, returned: Mapping[str, Any], samples: int) -> BatchResult:
        key = self.loss.key
        count = float(_scalar(key, "count", returned.get("count", samples)))  # waits for the device
        if not 0 <= count < math.inf:
            raise ConfigError(f"{key} returned a count of {count}. It must be 0 or more.")
        means = {name: value for name, value in returned.items() if name not in _NOT_MEANS}
        sums = {name: Sum(_scalar(key, name, mean) * count, count) for name, mean in means.items()}
        return BatchResult(returned["loss"], count, sums, targets=count)


class PairObjective(Objective):
    """The objective for batches of (input, target): `loss(model(input), target)`."""

    validates_more = True
    labels_are_checked = False  # whether a label per sample is known to be a class's number

    def __call__(self, model: nn.Module, batch: Any, samples: int) -> BatchResult:
        inputs, target = split_pair(batch)
        return self.loss_and_metrics(self.forward(model, inputs), target, samples, top=False)

    def eval_step(self, model: nn.Module, batch: Any, samples: int) -> BatchResult:
        inputs, target = split_pair(batch)
        return self.loss_and_metrics(self.forward(model, inputs), target, samples, top=True)

    def probe(self, model: nn.Module, batch: Any) -> None:
        self.forward(model, split_pair(batch)[0])

    def counts_samples(self, batch: Any) -> bool:
        settings = self.loss.cross_entropy
        if settings is None:
            return True
        return settings.weight is None and self._are_plain_labels(split_pair(batch)[1])

    def forward(self, model: Callable[[Any], Any], inputs: Any) -> Any:
        if isinstance(inputs, Clips):
            return _mean_of([logits_in(self.forward(model, clip)) for clip in inputs])
        with self._autocast:
            return model(self._arranged(inputs))

    def loss_and_metrics(self, output: Any, target: Any, samples: int, top: bool) -> BatchResult:
        """`top` adds what only validation needs."""
        if self.loss.is_torchs and hasattr(output, "to_tuple"):  # a Hugging Face model's
            output = logits_in(output)
        with self._autocast:
            loss = self.loss.function(output, target)
        counted: Count = samples
        settings = self.loss.cross_entropy
        if settings is not None and not self.counts_samples((None, target)):
            counted = settings.count_in(target)
            loss = _zero_if_nothing_counts(loss, output, counted, settings.weight is not None)
        sums = self._accuracies(output, target, top) if is_classification(output, target) else {}
        if not top:
            return BatchResult(loss, counted, sums)
        targets = sums["acc"].over if settings is not None and sums else counted
        return BatchResult(loss, counted, sums, output, target, targets)

    def _accuracies(self, output: torch.Tensor, target: torch.Tensor, top: bool) -> dict[str, Sum]:
        """Targets that name no class, such as padding, are neither right nor wrong."""
        classes, right = output.shape[1], output.argmax(1) == target
        counts = None
        over: Count = target.shape[0]
        if not self._are_plain_labels(target):
            labels = target.long()
            counts = (labels >= 0) & (labels < classes) & (labels != self.loss.ignored_label)
            right, over = right & counts, counts.sum(dtype=torch.float64)
        sums = {"acc": Sum(right.count_nonzero(), over)}
        if top and classes > _TOP:
            right = (output.topk(_TOP, 1).indices == target.unsqueeze(1)).any(1)
            sums["acc5"] = Sum((right if counts is None else right & counts).count_nonzero(), over)
        return sums

    def _are_plain_labels(self, target: Any) -> bool:
        return self.labels_are_checked and isinstance(target, torch.Tensor) and target.ndim == 1


class OwnObjective(Objective):
    """The objective for any batch: the user's `compute_loss(model, batch)`."""

    default_loss: torch.Tensor | None = None  # if it need not return one
    _tokens: TokenCounter | None = None

    def __call__(self, model: nn.Module, batch: Any, samples: int) -> BatchResult:
        return self._result_of(self._compute(model, batch), samples)

    def eval_step(self, model: nn.Module, batch: Any, samples: int) -> BatchResult:
        with _calls_of(model) as calls:
            returned = self._compute(model, batch)
        result = self._result_of(returned, samples)
        *inputs, own = calls[-1][1:] if calls else [None]
        output = logits_in(returned.get("output", own))
        is_models_own, target = output is logits_in(own), returned.get("target")
        places = _places(inputs, batch, samples) if is_models_own else None
        if places is not None:
            pair = output, target
            output, target = map_tensors(lambda t: t[places] if _has(samples, t) else t, pair)
        target = batch[1] if target is None and is_pair(batch) else target
        return result._replace(output=output, target=target, is_models_own=is_models_own)

    def _compute(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        self._tokens = self._tokens or TokenCounter(model)
        self._tokens.calls = []
        with self._autocast:
            returned = self.loss.function(model, self._arranged(batch))
        if self.default_loss is not None and isinstance(returned, dict) and "output" in returned:
            returned = {"loss": self.default_loss, **returned}
        returned = self._as_dict(returned)
        if hasattr(returned, "to_tuple"):  # a Hugging Face model's output, with much else in it
            returned = {"loss": returned["loss"], "output": returned}
        tokens = self._tokens.count(returned["loss"])
        return dict(returned) if tokens is None else {"count": tokens, **returned}


def is_pair(batch: Any) -> bool:
    return isinstance(batch, list | tuple) and len(batch) == 2


def split_pair(batch: Any) -> tuple[Any, Any]:
    if not is_pair(batch):
        length = f" of {len(batch)}" if isinstance(batch, list | tuple) else ""
        raise ConfigError(
            "transform must return a pair (input, target), but a batch is a "
            f"{type(batch).__name__}{length}. For other batches, give compute_loss(model, batch)."
        )
    return batch[0], batch[1]


def logits_in(output: Any) -> Any:
    return getattr(output, "logits", output)


def _mean_of(outputs: list[Any]) -> torch.Tensor:
    if not isinstance(outputs[0], torch.Tensor):
        raise ConfigError(
            f"clips averages the model's outputs, but one is a {type(outputs[0]).__name__}. "
            "Have it return a tensor, or go through the clips in a compute_loss."
        )
    return torch.stack(outputs).float().mean(0)


def is_classification(output: Any, target: Any) -> bool:
    return (
        isinstance(output, torch.Tensor)
        and isinstance(target, torch.Tensor)
        and not target.is_floating_point()
        and output.ndim == target.ndim + 1
        and output.shape[1] > 1
        and output.shape[2:] == target.shape[1:]
    )


def in_full_precision(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _scalar(key: str, name: str, value: Any) -> torch.Tensor | float:
    if name == "samples":
        raise ConfigError(f"{key} cannot return 'samples', since val_samples is taken.")
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.detach().reshape(()).double()
    raise ConfigError(f"{key} must return one number as {name!r}.")


def _zero_if_nothing_counts(
    loss: torch.Tensor, output: torch.Tensor, counted: Count, has_weights: bool
) -> torch.Tensor:
    """A mean over nothing is NaN. Its gradient is zero, except for classes whose weight is zero."""
    if not isinstance(counted, torch.Tensor):
        return loss
    counts = counted > 0
    if has_weights and output.requires_grad:
        output.register_hook(lambda gradient: torch.where(counts, gradient, 0))
    return torch.where(counts, loss, 0)


def _as_channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


@contextlib.contextmanager
def _calls_of(model: nn.Module) -> Iterator[list[Any]]:
    """Collect what the model gets and returns. Compiled code would not notice the hook."""
    calls: list[Any] = []
    hook = model.register_forward_hook(lambda *call: calls.append(call), with_kwargs=True)
    with hook, torch.compiler.set_stance("force_eager"):
        yield calls


def _has(rows: int, tensor: torch.Tensor) -> bool:
    return tensor.shape[:1] == (rows,) and tensor.numel() > 0


def _places(inputs: Any, batch: Any, samples: int) -> torch.Tensor | None:
    """If `compute_loss` has reordered the batch for the model, return where each sample went."""
    given = [each for each in tensors_in(inputs) if _has(samples, each)]
    seen = max(given, key=torch.numel, default=torch.empty(0))
    alike = [each for each in tensors_in(batch) if given and each.shape == seen.shape]
    if seen.is_complex() or any(torch.equal(each, seen) for each in alike):
        return None
    for rows in (each for each in alike if torch.equal(each.amax(0), seen.amax(0))):
        ids = torch.cat([rows, seen]).unique(dim=0, return_inverse=True)[1].view(2, -1)
        ids, order = ids.sort(stable=True)
        if torch.equal(*ids):
            return order[1][order[0].argsort()]
    return None
