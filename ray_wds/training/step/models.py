"""Builds the model that a config names."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.training.named import resolve


class Trivial(nn.LazyLinear):
    """One linear layer over the flattened input, which shows what the data path alone costs."""

    cls_to_become = None  # type: ignore[assignment]

    def __init__(self, num_classes: int) -> None:
        super().__init__(num_classes)

    def initialize_parameters(self, input: torch.Tensor) -> None:  # type: ignore[override]
        super().initialize_parameters(input.flatten(1))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input.flatten(1))


def small_cnn(num_classes: int) -> nn.Module:
    """Two convolutions with BatchNorm, and a head with dropout, for small images of any size."""

    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]

    return nn.Sequential(
        *block(3, 16),
        *block(16, 32),
        nn.AdaptiveAvgPool2d(7),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 128, bias=False),
        nn.LayerNorm(128),
        nn.ReLU(),
        nn.Dropout(0.1),
        nn.Linear(128, num_classes),
    )


_BUILT_IN: dict[str, Callable[..., nn.Module]] = {"trivial": Trivial, "small_cnn": small_cnn}
# These would return auxiliary outputs, which a plain loss cannot take.
_WITH_AUXILIARY = ("googlenet", "inception_v3")


def build_model(model: str | Callable[..., nn.Module], num_classes: int) -> nn.Module:
    """Build a model as `train_loop` does, for instance to load a checkpoint into it.

    model = build_model("resnet18", num_classes=10)
    model.load_state_dict(torch.load("checkpoint.pt", weights_only=True)["model"])
    """
    built = find_factory(model)(num_classes=num_classes)
    if not isinstance(built, nn.Module):
        raise ConfigError(f"The model's factory returned a {type(built).__name__}, not a module.")
    return built


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, _BatchNorm) for module in model.modules())


def find_factory(model: Any) -> Callable[..., nn.Module]:
    if isinstance(model, nn.Module):
        raise ConfigError("model must be a factory, not a module: lambda num_classes: MyModel().")
    if not isinstance(model, str) or ":" in model:
        return resolve("model", model)
    if model in _BUILT_IN:
        return _BUILT_IN[model]
    from torchvision import models

    names = models.list_models(module=models)
    if model not in names:
        raise unknown("model", model, [*names, *_BUILT_IN])
    options = {"aux_logits": False, "init_weights": True} if model in _WITH_AUXILIARY else {}
    return functools.partial(models.get_model, model, **options)
