"""Builds the model that a config names: ours, a factory's, or one that a library publishes."""

import contextlib
import copy
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ray_wds.base.errors import ConfigError, listed, unknown
from ray_wds.base.tensors import named_tensors
from ray_wds.base.values import as_count, as_switch
from ray_wds.training.named import checked_keywords, resolve, takes
from ray_wds.training.weights import fitted_weights

TIMM, HUGGING_FACE = "timm/", "hf/"
# These would return auxiliary outputs, which a plain loss cannot take.
_WITH_AUXILIARY = ("googlenet", "inception_v3")
_HUB_ARGUMENTS = ("revision", "token", "subfolder", "cache_dir")
_LOADING_ARGUMENTS = ("dtype", "attn_implementation")
_UNSET = 255  # in every byte, which makes a float NaN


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


@dataclass
class ModelRecipe:
    """A model's name or factory, checked as far as that goes without building it.

    A published model's last layer starts fresh if it has other classes than the weights. With
    `num_classes=None` in `model_args`, it has theirs.
    """

    name: Any
    num_classes: int
    pretrained: bool
    model_args: Mapping[str, Any] | None
    image_size: int | Sequence[int] | None

    def __post_init__(self) -> None:
        name = self.name
        if isinstance(name, nn.Module):
            raise ConfigError("model must be a factory, not a module: lambda num_classes: Net().")
        if is_published(name):
            self.keywords = {"num_classes": self.num_classes, **(self.model_args or {})}
            _check_published(name)
            return
        self._factory = _BUILT_IN[name] if name in list(_BUILT_IN) else resolve("model", name)
        self.keywords = checked_keywords("model_args", self._factory, self.model_args)
        if takes(self._factory, "num_classes"):
            self.keywords.setdefault("num_classes", self.num_classes)
        if self.pretrained:
            if not takes(self._factory, "pretrained"):
                raise ConfigError(
                    "pretrained needs a published model, or a factory that takes it. "
                    "For weights in a file, use init_from."
                )
            self.keywords["pretrained"] = True

    def build(self, fetch_weights: bool, needs_values: bool = True) -> nn.Module:
        """Without `fetch_weights`, a published model is built only to be loaded into."""
        if not is_published(self.name):
            return self._factory(**self.keywords)
        fetch = self.pretrained and fetch_weights
        if self.name.startswith(HUGGING_FACE):
            with contextlib.nullcontext() if needs_values else torch.device("meta"):
                return self._from_transformers(self.name.removeprefix(HUGGING_FACE), fetch)
        if self.name.startswith(TIMM):
            return self._from_timm(self.name.removeprefix(TIMM), fetch)
        return self._from_torchvision(fetch)

    def _from_timm(self, name: str, fetch: bool) -> nn.Module:
        timm, keywords = _import("timm"), dict(self.keywords)
        declared = None if ":" in name else timm.get_pretrained_cfg(name)
        if self.image_size and declared and declared.fixed_input_size:
            try:  # Some take any size as they are, and `img_size` would only change their weights.
                with torch.device("meta"):
                    images = torch.empty(1, keywords.get("in_chans", 3), *self._sides())
                    timm.create_model(name, **keywords).eval()(images)
            except (AssertionError, RuntimeError):
                keywords.setdefault("img_size", self.image_size)
        model = timm.create_model(name, fetch, **keywords)
        model.timm_arguments = keywords  # for `export`, since older versions of timm keep none
        return model

    def _from_torchvision(self, fetch: bool) -> nn.Module:
        from torchvision import models

        name, keywords = self.name, dict(self.keywords)
        keywords["num_classes"] = keywords["num_classes"] or 1000
        fixed = {"aux_logits": False} if name in _WITH_AUXILIARY else {}
        fresh: Any = {"init_weights": True, "transform_input": self.pretrained} if fixed else {}
        if self.image_size and name.startswith("vit_"):
            fresh["image_size"] = self._sides()[0]
        model = models.get_model(name, **fixed | fresh | keywords)
        if fetch:
            self._load(model, models.get_model(name, weights="DEFAULT", progress=False, **fixed))
            declared = models.get_model_weights(name).DEFAULT.transforms()
            model.pretrained_cfg = {"mean": declared.mean, "std": declared.std}  # as timm's have
        return model

    def _from_transformers(self, name: str, fetch: bool) -> nn.Module:
        """It is of the class that its config names, unless `architecture` names another."""
        transformers, changes = _import("transformers"), dict(self.keywords)
        classes, architecture = changes.pop("num_classes"), changes.pop("architecture", None)
        hub = {key: changes.pop(key) for key in _HUB_ARGUMENTS if key in changes}
        loading = {key: changes.pop(key) for key in _LOADING_ARGUMENTS if key in changes}
        dtype = loading.get("dtype", torch.float32)  # 16 bits would lose most of each update
        loading["dtype"] = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        try:
            own = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **hub)
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot load the model {self.name}: {error}") from None
        for key in (key for key in changes if not hasattr(own, key)):
            raise unknown("entry of model_args", key, [*own.to_dict(), "architecture"])
        kind = _class_for(transformers, own, architecture, wants_head=classes is not None)
        own = transformers.AutoConfig.from_pretrained(name, **hub, **changes)
        config = copy.deepcopy(own)
        is_classifier = kind.__name__.endswith("Classification")
        if classes and is_classifier and "num_labels" not in changes:
            config.num_labels = classes
        of_images = getattr(config, "vision_config", config)
        if self.image_size and hasattr(of_images, "image_size"):
            of_images.image_size = self.image_size
        if fetch and config.to_dict() == own.to_dict():
            model = kind.from_pretrained(name, config=config, **hub, **loading)
        else:
            model = kind._from_config(config, **loading)  # noqa: SLF001
            if fetch:
                self._load(model, kind.from_pretrained(name, config=own, **hub, **loading))
        for label, parameter in model.named_parameters():
            if is_classifier and label.endswith("mask_token"):  # DDP would wait for its gradient.
                parameter.requires_grad_(False)
        if fetch and kind.main_input_name == "pixel_values":
            with contextlib.suppress(OSError):  # It has no preprocessor_config.json.
                said, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name, **hub)
                found = {key: said.get(f"image_{key}") for key in ("mean", "std")}
                model.pretrained_cfg = {key: each for key, each in found.items() if each}
        return model

    def _load(self, model: nn.Module, trained: nn.Module) -> None:
        """Take the published weights, with a ViT's positions resized to `image_size`."""
        weights, fresh = trained.state_dict(), model.state_dict()
        for name in (name for name in fresh if "pos" in name and "embed" in name):
            if self.image_size and weights[name].shape != fresh[name].shape:
                weights[name] = _resized(weights[name], fresh[name].shape[-2], *self._sides())
        model.load_state_dict(fitted_weights(model, weights, f"the published {self.name}"))

    def _sides(self) -> Sequence[int]:
        size: Any = self.image_size
        return (size, size) if isinstance(size, int) else size


def _check_published(name: str) -> None:
    """Refuse a name that its library does not have, as far as that shows without the hub."""
    if name.startswith(HUGGING_FACE):
        _import("transformers")
    elif name.startswith(TIMM):
        timm, bare = _import("timm"), name.removeprefix(TIMM)
        if ":" not in bare and not timm.is_model(bare):  # as in local-dir:FOLDER
            raise unknown("timm model", bare, timm.list_models())
    elif "/" in name:
        raise ConfigError(f"For a model of transformers, write hf/{name}.")
    else:
        from torchvision import models

        names = models.list_models(module=models) + models.list_models(module=models.video)
        if name not in names:
            raise unknown("model", name, [*names, *_BUILT_IN])


def _class_for(transformers: Any, config: Any, architecture: str | None, wants_head: bool) -> Any:
    """A bare backbone for images gets a classifier's head, as timm's do."""
    named = architecture or next(iter(config.architectures or ()), None)
    kind: Any = getattr(transformers, str(named), None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise ConfigError(
            f"transformers has no model class {named}. Name one in model_args.architecture, such "
            "as BertForSequenceClassification."
        )
    is_backbone = str(named).endswith("Model") and kind.main_input_name == "pixel_values"
    with_head = f"{str(named).removesuffix('Model')}ForImageClassification"
    if is_backbone and wants_head and not architecture:
        return getattr(transformers, with_head, kind)
    return kind


def _resized(positions: torch.Tensor, tokens: int, height: int, width: int) -> torch.Tensor:
    """Interpolate the embeddings of a square grid of patches, which follow any class tokens."""
    rows = positions.reshape(-1, positions.shape[-1])
    side = math.isqrt(len(rows))
    extra = len(rows) - side * side
    grid = rows[extra:].T.reshape(1, -1, side, side).float()
    new_rows = round(math.sqrt((tokens - extra) * height / width))
    size = new_rows, (tokens - extra) // new_rows
    grid = nn.functional.interpolate(grid, size, mode="bicubic")
    resized = torch.cat([rows[:extra], grid.flatten(2)[0].T.to(rows.dtype)])
    return resized.reshape(*positions.shape[:-2], *resized.shape)


def _import(library: str) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError:
        raise ConfigError(
            f"{library}'s models need the extra `{library}`, or `pip install {library}`."
        ) from None


def materialise(model: nn.Module, needs_values: bool, is_loaded: bool) -> None:
    """Move its meta tensors to the CPU, where they are initialised alike at any world size.

    Without `needs_values` their memory is never touched, so the process does not grow.
    """
    tensors = named_tensors(model)
    empty = [name for name, tensor in tensors.items() if tensor.is_meta]
    if not empty:
        return
    adapters = {name for module in model.modules() for name in getattr(module, "peft_config", ())}
    if needs_values and not is_loaded and any(adapters & {*name.split(".")} for name in empty):
        raise ConfigError(
            "The adapter is on the meta device, where peft's first values are lost. Build it "
            "outside that device, at least on rank 0."
        )
    owners = [module for module in model.modules() if _is_meta(module, recurse=False)]
    wholes = [m for m in model.modules() if hasattr(m, "init_weights") and _is_meta(m, True)]
    for tensor in (tensors[name] for name in empty):  # in place, which keeps tied weights tied
        real = torch.empty(tensor.shape, dtype=tensor.dtype)
        if needs_values:
            _bytes_of(real).fill_(_UNSET)
        if isinstance(tensor, nn.Parameter):
            real = nn.Parameter(real, tensor.requires_grad)
        torch.utils.swap_tensors(tensor, real)
    if not needs_values:
        return
    with torch.no_grad():
        for module in reversed(owners):  # A parent may overrule its children.
            getattr(module, "reset_parameters", getattr(module, "_reset_parameters", tuple))()
        inner = {part for module in wholes for part in module.modules() if part is not module}
        for module in (each for each in wholes if each not in inner):
            module.init_weights()  # type: ignore[operator]
    loaded, tensors = model.state_dict().keys() if is_loaded else (), named_tensors(model)
    unset = [name for name in empty if name not in loaded and _is_unset(tensors[name])]
    if unset:
        raise ConfigError(
            f"The model is on the meta device, and nothing gives {listed(unset)} a value. Set it "
            "in its module's reset_parameters method, or in the model's init_weights."
        )


def _is_meta(module: nn.Module, recurse: bool) -> bool:
    return {tensor.is_meta for tensor in named_tensors(module, recurse).values()} == {True}


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)


def _is_unset(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and int(_bytes_of(tensor).min()) == _UNSET
