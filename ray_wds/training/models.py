"""Builds the model that a config names: ours, a library's, or a factory's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ray_wds.base.errors import ConfigError
from ray_wds.base.values import as_count, as_switch
from ray_wds.training.named import checked_keywords, resolve, takes
from ray_wds.training.published import HUGGING_FACE, TIMM, Published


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


def build_model(
    model: str | Callable[..., nn.Module],
    num_classes: int,
    pretrained: bool = False,
    model_args: Mapping[str, Any] | None = None,
    image_size: int | Sequence[int] | None = None,
) -> nn.Module:
    """Build a model as `train_loop` does, for instance to load a checkpoint into it.

    model = build_model("resnet18", num_classes=10)
    model.load_state_dict(torch.load("checkpoint.pt", weights_only=True)["model"])
    """
    classes, pretrained = as_count("num_classes", num_classes), as_switch("pretrained", pretrained)
    return ModelRecipe(model, classes, pretrained, model_args, image_size).build(fetch_weights=True)


def is_published(model: Any) -> bool:
    is_name = isinstance(model, str) and model not in _BUILT_IN
    return is_name and (":" not in model or model.startswith((TIMM, HUGGING_FACE)))


class ModelRecipe:
    """A model's factory with its keywords, checked as far as that goes without building it."""

    def __init__(
        self,
        model: Any,
        num_classes: int,
        pretrained: bool,
        keywords: Mapping[str, Any] | None,
        image_size: int | Sequence[int] | None,
    ) -> None:
        if isinstance(model, nn.Module):
            raise ConfigError("model must be a factory, not a module: lambda num_classes: Net().")
        self._published = None
        if is_published(model):
            keywords = {"num_classes": num_classes, **(keywords or {})}
            self._published = Published(model, keywords, pretrained, image_size)
            self._published.check(_BUILT_IN)
            return
        self._factory = _BUILT_IN[model] if model in list(_BUILT_IN) else resolve("model", model)
        self._keywords = checked_keywords("model_args", self._factory, keywords)
        if takes(self._factory, "num_classes"):
            self._keywords.setdefault("num_classes", num_classes)
        if pretrained and not takes(self._factory, "pretrained"):
            raise ConfigError(
                "pretrained needs a published model, or a factory that takes it. "
                "For weights in a file, use init_from."
            )
        if pretrained:
            self._keywords["pretrained"] = True

    def build(self, fetch_weights: bool, needs_values: bool = True) -> nn.Module:
        """Without `fetch_weights`, a published model is built only to be loaded into."""
        if self._published:
            return self._published.build(fetch_weights, needs_values)
        return self._factory(**self._keywords)
