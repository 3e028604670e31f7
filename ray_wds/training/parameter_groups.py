"""Groups parameters by their weight decay and their layer's share of the learning rate."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ray_wds.base.errors import ConfigError
from ray_wds.training.blocks import layers_of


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


def layer_scales(model: nn.Module, decay: float) -> list[float]:
    """Return each parameter's share of the rate. A timm model says what its layers are."""
    of_timm: list[Any] = [each for each in model.modules() if hasattr(type(each), "group_matcher")]
    if len(of_timm) == 1:  # It may be wrapped, as by peft, or be the backbone under a head.
        from timm.models import group_parameters

        layers: Any = group_parameters(of_timm[0], of_timm[0].group_matcher(False), reverse=True)
        last = max(layers.values())
        below = {p: last - layers.get(name, last) for name, p in of_timm[0].named_parameters()}
        return [decay ** below.get(parameter, 0) for parameter in model.parameters()]
    blocks = layers_of(model)
    numbers = {p: number for number, block in enumerate(blocks, 1) for p in block.parameters()}
    scales, latest = [], 0
    for parameter in model.parameters():  # A stem is 0, and the rest goes with what follows.
        latest = numbers.get(parameter, latest)
        number = numbers.get(parameter, latest and latest + 1)
        scales.append(decay ** (len(blocks) + 1 - number))
    return scales


def grouped(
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
