"""The optimizer and its learning rate. A checkpoint restores its state, but not its settings."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.base.values import as_number
from ray_wds.training.config_keys import Default, Keywords
from ray_wds.training.errors import CheckpointError
from ray_wds.training.named import checked_keywords, named_parameters, resolve, takes_any_keyword
from ray_wds.training.sharding import is_sharded, placed_like

_OF_LOSS = "of_loss"  # marks the group of the loss's parameters
_NEED_A_MODEL = {"layer_decay", "filter_bias_and_bn", "param_group_fn"}
_BUILT_IN: dict[str, Callable[..., Any]] = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}


class OptimizerRecipe:
    """An optimizer's factory, with the keywords that it will be given.

    Args:
        settings: The config's lr, momentum and weight_decay. A `Default` yields to the factory's.
        keywords: `optimizer_args`, which are passed as they are.
    """

    def __init__(self, optimizer: Any, settings: Keywords, keywords: Keywords | None) -> None:
        self._factory = factory = _find_factory(optimizer)
        keywords = checked_keywords("optimizer_args", factory, keywords)
        self._named = named_parameters(factory)
        bound = factory.keywords if isinstance(factory, functools.partial) else {}
        self._keywords: dict[str, Any] = {}
        self.unused: list[str] = []  # the settings that were given, and have no effect
        takes_any = takes_any_keyword(factory)
        for name, value in settings.items():
            is_given = not isinstance(value, Default)
            through_kwargs = takes_any and (is_given or name == "lr")
            if not (name in self._named or through_kwargs):
                if is_given and name != "momentum":  # which a sweep over optimizers gives to all
                    raise ConfigError(f"The optimizer takes no {name}. Leave that key out.")
                self.unused += [name] if is_given else []
            elif is_given or name not in bound:
                self._keywords[name] = float(value)
        self._keywords.update(keywords)
        # timm takes a model or parameters, and with parameters it passes over these in silence.
        self._wants_model = not _NEED_A_MODEL.isdisjoint(self._keywords.keys() | bound.keys())

    def build(
        self,
        model: nn.Module,
        of_loss: list[nn.Parameter],
        fuse: bool,
        scales: dict[nn.Parameter, float],
        exempt: set[nn.Parameter],
    ) -> torch.optim.Optimizer:
        """The loss's parameters come last. `fuse` applies to the built-in optimizers.

        `scales` holds shares of the rate, and `exempt` the parameters without weight decay.
        """
        keywords: dict[str, Any] = dict(self._keywords)
        if fuse and self._factory in _BUILT_IN.values():
            keywords.setdefault("fused", True)
        if "model" in self._named:
            keywords["model"] = model
        trained: Any = [p for p in model.parameters() if p.requires_grad]
        if self._named[:1] == ["model"]:
            arguments: list[Any] = []
        elif self._named[:1] == ["model_or_params"] and self._wants_model:
            arguments = [model]
        else:
            arguments = [_grouped(trained, scales, exempt) if scales or exempt else trained]
        if (scales or exempt) and (not arguments or arguments[0] is model):
            raise ConfigError(
                "This optimizer takes the model and makes its own groups, so it goes with neither "
                "no_decay nor layer_decay."
            )
        built = self._factory(*arguments, **keywords)
        taken = {parameter for group in built.param_groups for parameter in group["params"]}
        rest = [parameter for parameter in of_loss if parameter not in taken]
        for group in _grouped(rest, {}, exempt):
            built.add_param_group(group | {_OF_LOSS: True})
        return built


def _find_factory(optimizer: Any) -> Callable[..., torch.optim.Optimizer]:
    if not isinstance(optimizer, str) or ":" in optimizer:
        return resolve("optimizer", optimizer)
    if optimizer.lower() not in _BUILT_IN:
        raise unknown("optimizer", optimizer, _BUILT_IN)
    return _BUILT_IN[optimizer.lower()]


def without_decay(modules: Sequence[nn.Module], no_decay: Sequence[str]) -> set[nn.Parameter]:
    """Return the parameters that `no_decay` means. A pattern matches whole parts of a name."""
    named = [
        (name, owner, parameter)
        for module in modules
        for prefix, owner in module.named_modules()
        for name, parameter in owner.named_parameters(prefix, recurse=False)
    ]
    found = set()
    for word in no_decay:
        matches = {parameter for name, owner, parameter in named if _means(word, name, owner)}
        if not matches and word not in ("bias", "norm", "embedding"):
            raise ConfigError(
                f"no_decay has {word!r}, which is no part of a parameter's name, such as "
                f"{named[-1][0]}. Use * for any text."
            )
        found |= matches
    return found


def _means(word: str, name: str, owner: nn.Module) -> bool:
    if word == "bias":
        return "bias" in name.rpartition(".")[2].split("_")  # as in in_proj_bias and bias_ih_l0
    if word == "norm":
        return any("Norm" in kind.__name__ for kind in type(owner).__mro__)
    if word == "embedding":
        return isinstance(owner, nn.Embedding | nn.EmbeddingBag)
    return fnmatchcase(f".{name}.", f"*.{word}.*")


def _grouped(
    parameters: list[nn.Parameter], scales: dict[nn.Parameter, float], exempt: set[nn.Parameter]
) -> list[dict[str, Any]]:
    """Return an optimizer's groups. `lr_scale` is timm's, which the schedule applies."""
    groups: dict[tuple[float, bool], dict[str, Any]] = {}
    for parameter in parameters:
        scale, is_exempt = scales.get(parameter, 1), parameter in exempt
        group = groups.setdefault((scale, is_exempt), {"params": []})
        group["params"].append(parameter)
        if scales:
            group["lr_scale"] = scale
        if is_exempt:
            group["weight_decay"] = 0.0
    return list(groups.values())


class Optimizer:
    """A torch optimizer whose learning rate, momentum and decay never come from a checkpoint.

    A group's rate is (its peak x its adjustment + its offset) x the schedule's factor. Callbacks
    change the adjustment, or the offset where the peak is 0.
    """

    def __init__(self, inner: torch.optim.Optimizer) -> None:
        self.inner = inner
        self._peak_rates = [_peak_rate(group, inner.defaults) for group in inner.param_groups]
        self._adjustments = [1.0] * len(self._peak_rates)
        self._offsets = [0.0] * len(self._peak_rates)
        self._factor = 1.0  # the latest above 0
        self._set_rates(1.0)
        self._start_momentum()

    @property
    def lr(self) -> float:
        """The first group's rate, before its `lr_scale`."""
        return self._rates[0] / (self.inner.param_groups[0].get("lr_scale") or 1)

    @property
    def peak_lr(self) -> float:
        return self._peak_rates[0] / (self.inner.param_groups[0].get("lr_scale") or 1)

    def scale_lr(self, factor: float) -> None:
        if self._note_adjustments() or factor != self._applied:
            self._set_rates(factor)

    def state_dict(self) -> dict[str, Any]:
        self._note_adjustments()
        rates = {"lr_adjustments": list(self._adjustments), "lr_offsets": list(self._offsets)}
        ours = {"kind": type(self.inner).__name__, "lr_factor": self._factor, **rates}
        return self.inner.state_dict() | ours

    def load_state_dict(self, state: dict[str, Any]) -> None:
        current = self.state_dict()
        saved_groups, built_groups = list(state["param_groups"]), current["param_groups"]
        if _OF_LOSS not in saved_groups[-1]:  # They start fresh, as their values may.
            saved_groups += [group for group in built_groups if _OF_LOSS in group]
        theirs = _outline(state["kind"], saved_groups)
        ours = _outline(current["kind"], built_groups)
        if theirs != ours:
            raise CheckpointError(
                f"its optimizer is {theirs}, and the config's is {ours}. "
                "To take only the weights, use init_from under another name"
            )
        # A group's settings stay as they were built. What the optimizer added to it is restored.
        settings = [*self.inner.defaults, "params", "lr_scale"]
        groups = [
            saved | {key: built[key] for key in settings if key in built}
            for saved, built in zip(saved_groups, built_groups, strict=True)
        ]
        live = dict(enumerate(p for group in self.inner.param_groups for p in group["params"]))
        for number in sorted(live.keys() & state["state"].keys()):
            saved = state["state"][number].items()
            state["state"][number] = {name: placed_like(each, live[number]) for name, each in saved}
        self.inner.load_state_dict({"state": state["state"], "param_groups": groups})
        for parameter, entries in self.inner.state.items():
            for name, value in entries.items():  # a fused step assumes the parameter's strides
                is_alike = type(value) is torch.Tensor and value.shape == parameter.shape
                if is_alike and value.stride() != parameter.stride():
                    entries[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
        adjustments, offsets = state["lr_adjustments"], state["lr_offsets"]
        self._adjustments[: len(adjustments)], self._offsets[: len(offsets)] = adjustments, offsets
        self._set_rates(state["lr_factor"])
        self._start_momentum()

    def _set_rates(self, factor: float) -> None:
        parts = zip(self._peak_rates, self._adjustments, self._offsets, strict=True)
        self._rates = [(peak * adjustment + offset) * factor for peak, adjustment, offset in parts]
        for group, rate in zip(self.inner.param_groups, self._rates, strict=True):
            group["lr"] = rate
        self._applied, self._factor = factor, factor or self._factor

    def _note_adjustments(self) -> bool:
        """Keep a callback's changes to the rates from the schedule, and tell if there were any."""
        rates = [group["lr"] for group in self.inner.param_groups]
        if rates == self._rates:
            return False
        if len(rates) != len(self._rates):
            raise ConfigError(
                "The optimizer's groups have changed, which neither DDP nor a checkpoint can "
                "follow. To train more layers, start another run with init_from."
            )
        for i, (rate, peak) in enumerate(zip(rates, self._peak_rates, strict=True)):
            if rate != self._rates[i]:
                full = float(rate) / self._factor
                self._adjustments[i], self._offsets[i] = (full / peak, 0.0) if peak else (1.0, full)
        return True

    def _start_momentum(self) -> None:
        """Fused SGD leaves new momentum buffers unset if the scaler skips their first step."""
        if not isinstance(self.inner, torch.optim.SGD):
            return
        for group in self.inner.param_groups:
            if not (group["fused"] and group["momentum"]):
                continue
            for parameter in group["params"]:
                state = self.inner.state[parameter]
                if state.get("momentum_buffer") is None:
                    state["momentum_buffer"] = torch.zeros_like(parameter)


class LossScaler(torch.amp.GradScaler):
    """torch's scaler for fp16, which also resumes from a checkpoint that was made without it."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict:
            super().load_state_dict(state_dict)

    def _unscale_grads_(self, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        """torch lets the ranks agree on an overflow only if the first gradient is sharded."""
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        ordered = sorted(parameters, key=is_sharded, reverse=True)
        reordered: Any = SimpleNamespace(param_groups=[{"params": ordered}])
        return super()._unscale_grads_(reordered, *arguments, **keywords)


def _peak_rate(group: dict[str, Any], defaults: dict[str, Any]) -> float:
    """timm leaves `lr_scale` to the schedule. Others have applied it, and only keep a note."""
    rate, scale = float(group["lr"]), group.get("lr_scale", 1)
    return rate if math.isclose(rate, float(defaults.get("lr") or 0) * scale) else rate * scale


def _outline(kind: str, groups: list[dict[str, Any]]) -> str:
    return f"{kind} over {[len(group['params']) for group in groups]} tensors"


@dataclass(frozen=True, kw_only=True)
class LrSchedule:
    """Linear warm-up, and then a shape: a named one, or a function from progress to a factor.

    Progress is measured in samples, so the schedule survives a change of batch size. A length that
    is set in steps, by `max_steps` or `fixed_steps_per_epoch`, stays that many steps.
    """

    kind: str | Callable[[float], float]
    warmup_epochs: float = 0
    warmup_steps: int = 0
    floor: float = 0  # the share of the peak rate at which a shape ends
    cooldown: float = 0.2  # the share of the run in which "wsd" decays
    milestones: Sequence[float] | None = None  # in epochs
    gamma: float = 0.1
    epochs: float = math.inf
    max_steps: int | None = None
    fixed_steps_per_epoch: bool = False
    global_batch: float  # the mean, if steps vary
    samples_per_epoch: int

    def factor(self, step: int, samples_seen: float) -> float:
        """Return the share of the peak rate for the step that follows these."""
        if self.fixed_steps_per_epoch:
            samples_seen = step * self.global_batch
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        warmup = self.warmup_epochs * self.samples_per_epoch
        if samples_seen < warmup:
            return min(1.0, (samples_seen + self.global_batch) / warmup)
        if self.kind == "constant":
            return 1.0
        if self.warmup_steps:  # An epoch's last step may be short.
            steps_per_epoch = math.ceil(round(self.samples_per_epoch / self.global_batch, 6))
            epochs, steps = divmod(self.warmup_steps, steps_per_epoch)
            warmup = epochs * self.samples_per_epoch + steps * self.global_batch
        samples_left = ((self.max_steps or math.inf) - step) * self.global_batch
        total = min(self.epochs * self.samples_per_epoch, samples_seen + samples_left)
        if self.kind == "multistep":
            milestones = [total / 2, total * 3 / 4]
            if self.milestones is not None:
                milestones = [epochs * self.samples_per_epoch for epochs in self.milestones]
            return max(self.floor, self.gamma ** sum(samples_seen >= each for each in milestones))
        start = max(warmup, total * (1 - self.cooldown)) if self.kind == "wsd" else warmup
        done = min(1.0, max(0.0, samples_seen - start) / max(1, total - start))
        return self.floor + (1 - self.floor) * self._shape(done)

    def _shape(self, done: float) -> float:
        if callable(self.kind):
            return as_number(f"What lr_schedule returns for {done:g}", self.kind(done))
        return (1 + math.cos(math.pi * done)) / 2 if self.kind == "cosine" else 1 - done
