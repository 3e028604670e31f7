"""`export`: a trained model as a folder that its own library loads, without ray_wds."""

import contextlib
import json
import logging
import math
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL.Image import Resampling
from torch import nn

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.base.scratch import Scratch
from ray_wds.base.seeding import preserved_globals
from ray_wds.base.values import as_optional_switch, as_switch
from ray_wds.training.checkpoint import CheckpointFile
from ray_wds.training.checkpointer import read_best
from ray_wds.training.config_keys import EXPORT_KEYS, MODEL_KEYS, as_checkpoint, as_location
from ray_wds.training.config_record import plain
from ray_wds.training.group import Group
from ray_wds.training.storage_path import StoragePath
from ray_wds.training.train_config import top_key
from ray_wds.training.trained import Trained, settings_for
from ray_wds.training.transforms import unchecked_transform
from ray_wds.training.weights import Weights, digest_of
from ray_wds.vision.images import preprocessing_of

log = logging.getLogger(__name__)

About = dict[str, Any]  # what ray_wds.json holds
_NO_SHARDS = "/"  # which a config must name, and nothing here reads


def export(
    checkpoint: Any,
    folder: str | os.PathLike[str],
    *,
    ema: bool | None = None,
    trust: bool = False,
    **config_changes: Any,
) -> str:
    """Write the weights that `predict` would use to a folder, with labels and preprocessing.

        export("runs/first", "model")
        AutoModelForImageClassification.from_pretrained("model")

    It returns what loads the folder: "transformers", "timm" (as local-dir:FOLDER), "peft", or for
    any other model "safetensors".

    Args:
        checkpoint: Whatever `resume_from` takes. A run's folder means its best, or else its latest.
        folder: A path or URL that is empty or not there.
        ema: Whether to take the averaged weights. By default, if `best_metric` was theirs.
        trust: Let the checkpoint name any code, and not only our built-ins and your own.
        config_changes: Keys of the model or the transform, such as a `model` that was a lambda.
    """
    ema, trust = as_optional_switch("ema", ema), as_switch("trust", trust)
    for key in {top_key(dotted) for dotted in config_changes} - EXPORT_KEYS:
        raise unknown("key of export", key, EXPORT_KEYS)
    target = StoragePath.at(as_location("folder", folder))
    if target.is_file() or target.modification_times():
        raise ConfigError(f"{target} is not empty, and two models must not mix. Name a new folder.")
    file = read_best(as_checkpoint("checkpoint", checkpoint))
    of_model = {k: v for k, v in config_changes.items() if top_key(k) in MODEL_KEYS}
    config = settings_for(file.parts(), _NO_SHARDS, of_model, trust, MODEL_KEYS).config
    about = {
        **{key: plain(getattr(config, key)) for key in ("model", "model_args", "num_classes")},
        "step": file.part("progress")["step"],
        "labels": file.part("data").get("classes") or None,
        "preprocessing": _preprocessing(file, config_changes, trust),
    }
    group = Group(torch.device("cpu"), is_alone=True)
    with preserved_globals(), target.parent.as_checkpoint_error("write to"):
        trained = Trained(config, file, ema, group)
        model, is_adapter = _loaded(trained, file)
        target.parent.create()
        with Scratch.new(target.parent.path if target.is_local else None) as scratch:
            draft = Path(scratch, "export")
            draft.mkdir()
            library = _write(model, is_adapter, draft, about)
            if file.part("loss"):
                (draft / "loss").mkdir()  # timm would take a file beside the model's for that
                _save_weights(file.part("loss"), draft / "loss/model.safetensors")
            about |= {"library": library, "averaged": trained.is_averaged}
            (draft / "ray_wds.json").write_text(json.dumps(about, indent=2))
            if target.is_local:
                draft.replace(target.path)
            else:
                target.upload_changed(str(draft), {})
    group.say(f"Exported the {trained.which} of {file.origin} to {target}, for {library}.")
    return library


def _preprocessing(file: CheckpointFile, changes: dict[str, Any], trust: bool) -> About | None:
    """Describe validation's transform. A model does not need it, so it may be missing."""
    of_transform = {k: v for k, v in changes.items() if top_key(k) not in ("model", "model_args")}
    keys = EXPORT_KEYS - {"model", "model_args", "init_from"}
    try:
        config = settings_for(file.parts(), _NO_SHARDS, of_transform, trust, keys).config
    except ConfigError as error:
        log.warning("The folder gets no preprocessing. %s", error)
        return None
    return preprocessing_of(unchecked_transform(config, False, file.normalising()))


def _loaded(trained: Trained, file: CheckpointFile) -> tuple[Any, bool]:
    """Return the model, and whether its adapters are all in which it differs from a new one."""
    model: Any = getattr(trained.model, "_orig_mod", trained.model)  # its factory may compile it
    if any(map(nn.parameter.is_lazy, model.state_dict().values())):
        model.load_state_dict(file.weights(), strict=False)  # from which they take their sizes
    adapters = set(getattr(model, "peft_config", ()))

    def base() -> list[int]:
        named = model.state_dict().items() if adapters else ()
        return [digest_of(tensor) for name, tensor in named if adapters.isdisjoint(name.split("."))]

    as_built = base()
    trained.load()
    if base() == as_built:
        return model, bool(adapters)
    log.info("More than the adapter has changed, so it is merged into the whole model.")
    if not hasattr(model, "merge_and_unload"):
        raise ConfigError("Only a model from peft's get_peft_model can be merged with its adapter.")
    return model.merge_and_unload(), False


def _write(model: Any, is_adapter: bool, folder: Path, about: About) -> str:
    if is_adapter:
        model.save_pretrained(str(folder))
        if hasattr(model, "can_generate"):
            _write_processor(model, folder, about)
        return "peft"
    if hasattr(model, "can_generate"):
        if about["labels"] and len(about["labels"]) == model.config.num_labels:
            model.config.id2label = dict(enumerate(map(str, about["labels"])))
            model.config.label2id = {name: i for i, name in model.config.id2label.items()}
        with torch.device("meta"):
            rebuilt = type(model)(model.config)
        if _is_alike(rebuilt, model):
            model.save_pretrained(folder)
            _write_processor(model, folder, about)
            return "transformers"
    elif "architecture" in getattr(model, "pretrained_cfg", ()):
        import timm

        _write_for_timm(model, folder, about)
        if _is_alike(timm.create_model(f"local-dir:{folder}"), model):
            return "timm"
        for file in folder.iterdir():
            file.unlink()
    _save_weights(Weights(model).state_dict(), folder / "model.safetensors")
    return "safetensors"


def _is_alike(rebuilt: nn.Module, model: nn.Module) -> bool:
    """Compare a model with what its library makes of its config. A factory may have changed it."""

    def shapes(module: nn.Module) -> dict[str, Any]:
        return {name: tensor.shape for name, tensor in module.state_dict().items()}

    is_same = shapes(rebuilt) == shapes(model)
    if not is_same:
        log.warning(
            "The model is not as its config describes it, so only its factory can build it."
        )
    return is_same


def _write_processor(model: Any, folder: Path, about: About) -> None:
    """Copy the base model's tokenizer or processor, with our own steps for images."""
    import transformers

    processor, steps = None, about["preprocessing"]
    with contextlib.suppress(OSError, ValueError):  # It has none.
        processor = transformers.AutoProcessor.from_pretrained(
            model.name_or_path, trust_remote_code=False
        )
    if steps:
        resize, crop = steps["resize"], steps["crop"]
        given = {"size": resize, "crop_size": crop}
        sizes: dict[str, Any] = {name: _in_words(sides) for name, sides in given.items() if sides}
        for_images = transformers.CLIPImageProcessor(
            do_resize=bool(resize),
            do_center_crop=bool(crop),
            resample=Resampling[steps["interpolation"].upper()],
            image_mean=steps["mean"],
            image_std=steps["std"],
            **sizes,
        )
        if hasattr(processor, "image_processor"):
            processor.image_processor = for_images  # type: ignore[union-attr]
        else:
            processor = for_images
    if processor is not None:
        processor.save_pretrained(folder)


def _in_words(sides: int | list[int]) -> dict[str, int]:
    if isinstance(sides, int):
        return {"shortest_edge": sides}
    return dict(zip(("height", "width"), sides, strict=True))


def _write_for_timm(model: Any, folder: Path, about: About) -> None:
    from timm.models import save_for_hf

    described = {k: v for k, v in model.pretrained_cfg.items() if not k.startswith("test_")}
    if steps := about["preprocessing"]:
        size = steps["crop"] or steps["resize"] or described["input_size"][1:]
        described |= {name: steps[name] for name in ("mean", "std", "interpolation")}
        described |= {"input_size": (3, *size), "crop_mode": "squash", "crop_pct": 1.0}
        if steps["crop"]:  # timm rounds the side down
            share = math.nextafter(max(size) / steps["resize"], 0)
            described |= {"crop_mode": "center", "crop_pct": share}
    model.pretrained_cfg = described
    labels = {"label_names": list(map(str, about["labels"]))} if about["labels"] else {}
    arguments = getattr(model, "timm_arguments", None)
    # Up to 1.0.28, timm reads a local folder with torch.load, for which it needs the .bin file.
    save_for_hf(model, str(folder), labels, arguments, safe_serialization="both")


def _save_weights(weights: dict[str, torch.Tensor], file: Path) -> None:
    """Tied weights are stored under each of their names, so that `load_state_dict` takes them."""
    copies = {name: tensor.contiguous().clone() for name, tensor in weights.items()}
    safetensors.torch.save_file(copies, file)
