"""A config's loss: what its mean is over, and which of its parameters are trained."""

import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from ray_wds.base.errors import ConfigError
from ray_wds.training.config_keys import Keywords
from ray_wds.training.named import checked_keywords, named_parameters, resolve, with_keywords
from ray_wds.training.weights import Weights, bare_name

IGNORED_LABEL = -100  # cross-entropy's default ignore_index
_BY_TARGETS = (functional.cross_entropy, functional.nll_loss)
_FORWARDS_BY_TARGETS = (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward)
_TENSOR_KEYWORDS = ("weight", "pos_weight")


class CrossEntropy(NamedTuple):
    """The settings that decide what a cross-entropy is the mean over."""

    weight: torch.Tensor | None
    ignore_index: int

    def count_in(self, target: torch.Tensor) -> torch.Tensor | float:
        if target.is_floating_point():  # class probabilities
            return target.numel() / target.shape[1]
        counts = target != self.ignore_index
        if self.weight is None:
            return counts.sum(dtype=torch.float64)
        return (self.weight[target.long() * counts] * counts).sum(dtype=torch.float64)


_PLAIN = CrossEntropy(None, IGNORED_LABEL)


class Loss:
    """The callable of `loss` or `compute_loss`, with its keywords bound and on its device.

    Attributes:
        module: What holds its parameters and buffers. It is empty for a plain function.
        cross_entropy: Set if the loss is torch's mean over class targets.
        constants: The parameters and buffers that are neither trained, synchronised nor saved.
    """

    def __init__(self, key: str, named: Any, keywords: Keywords, device: torch.device) -> None:
        self.key = key
        function: Any = functional.cross_entropy if named is None else resolve(key, named)
        keywords = {name: _on_device(name, each, device) for name, each in keywords.items()}
        if keywords.get("reduction", "mean") != "mean":
            raise ConfigError("loss_args cannot change the reduction: the loop needs a mean.")
        if inspect.isclass(function):
            keywords = checked_keywords("loss_args", function, keywords)
            function, keywords = function(**keywords), {}
        self.function: Callable[..., Any] = with_keywords("loss_args", function, keywords)
        self.module = _module_behind(self.function).to(device)
        self.cross_entropy = _cross_entropy_in(self.function)
        bare = getattr(self.function, "func", self.function)
        self.is_torchs = str(getattr(bare, "__module__", "")).startswith("torch.nn.")
        self.ignored_label = (self.cross_entropy or _PLAIN).ignore_index
        self.constants = set(self._constant_names())

    def trained_parameters(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """Return those that want gradients, and are neither the model's nor a teacher's."""
        of_model = set(model.parameters())
        own = {name: p for name, p in self.module.named_parameters() if p not in of_model}
        return {n: p for n, p in own.items() if p.requires_grad and n not in self.constants}

    def buffers(self) -> list[torch.Tensor]:
        named = self.module.named_buffers()
        return [buffer for name, buffer in named if name not in self.constants]

    def state_dict(self) -> dict[str, Any]:
        state = Weights(self.module).state_dict()
        constant = set(map(bare_name, self.constants))
        return {name: value for name, value in state.items() if name not in constant}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """What the checkpoint lacks starts fresh."""
        weights, fresh = Weights(self.module, "loss"), self.state_dict()
        shared = {name: state[name] for name in fresh if name in state}
        weights.load_state_dict(weights.state_dict() | shared)

    def _constant_names(self) -> Iterator[str]:
        """A module in eval mode is a teacher, and torch's own losses hold only settings."""
        for prefix, module in self.module.named_modules():
            if not module.training or type(module).__module__ == nn.NLLLoss.__module__:
                yield from dict(module.named_parameters(prefix, recurse=False))
                yield from dict(module.named_buffers(prefix, recurse=False))


def _on_device(name: str, value: Any, device: torch.device) -> Any:
    """A YAML file can give class weights only as a list."""
    if name in _TENSOR_KEYWORDS and isinstance(value, list | tuple):
        return torch.tensor(value, dtype=torch.float32, device=device)
    return value.to(device) if isinstance(value, torch.Tensor) else value


def _module_behind(function: Any) -> nn.Module:
    while isinstance(function, functools.partial):
        function = function.func
    owner = function.__self__ if inspect.ismethod(function) else function
    return owner if isinstance(owner, nn.Module) else nn.Module()


def _cross_entropy_in(function: Any) -> CrossEntropy | None:
    settings: dict[str, Any] = {}
    if isinstance(function, functools.partial) and not function.args:
        function, settings = function.func, function.keywords
    if getattr(type(function), "forward", None) in _FORWARDS_BY_TARGETS:
        names = ("weight", "ignore_index", "reduction")
        settings = {name: getattr(function, name) for name in names}
    elif not any(function is known for known in _BY_TARGETS):
        return None
    if settings.get("reduction", "mean") != "mean":
        return None
    return CrossEntropy(settings.get("weight"), settings.get("ignore_index", IGNORED_LABEL))


def hugging_face_parts(model: nn.Module) -> list[nn.Module]:
    """Return transformers' models, and peft's wrappers."""
    return [module for module in model.modules() if hasattr(module, "can_generate")]


class TokenCounter:
    """Watches the calls that `compute_loss` makes, whose labels may be anywhere in its batch."""

    def __init__(self, model: nn.Module) -> None:
        self.calls: list[tuple[Any, ...]] | None = None  # a list while it watches
        self._is_used: bool | None = None  # whether the model's loss is part of `compute_loss`'s
        for module in hugging_face_parts(model):
            module.register_forward_hook(self._note, with_kwargs=True)

    def count(self, loss: torch.Tensor) -> torch.Tensor | None:
        """Stop watching. If a model's mean over tokens is in this loss, return what it counted."""
        calls, self.calls = self.calls or [], None
        for module, arguments, given, output in calls:
            given = dict(zip(named_parameters(module), arguments, strict=False)) | given
            named = [getattr(output, name, None) for name in ("loss", "logits")]
            found: Any = [given.get("labels"), *(output[:2] if type(output) is tuple else named)]
            if sum(map(torch.is_tensor, found)) < 3:
                continue
            labels, own, logits = found
            if labels.is_floating_point() or logits.shape[:-1] != labels.shape:
                continue
            if loss.requires_grad and not own.requires_grad:  # a teacher's
                continue
            if loss.requires_grad and self._is_used is None:  # which validation cannot see
                self._is_used = any(node is own.grad_fn for node in _graph_of(loss))
            if given.get("shift_labels") is not None:
                labels = given["shift_labels"]
            elif labels.ndim > 1 and module.can_generate() and not module.config.is_encoder_decoder:
                labels = labels[..., 1:]  # nothing predicts the first token
            is_used = own is loss or self._is_used is not False
            return (labels != IGNORED_LABEL).sum() if is_used else None
        return None

    def _note(self, *call: Any) -> None:
        if self.calls is not None:
            self.calls.append(call)


def _graph_of(tensor: torch.Tensor) -> Iterator[Any]:
    waiting, seen = deque([tensor.grad_fn]), set()
    while waiting:
        node = waiting.popleft()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]
