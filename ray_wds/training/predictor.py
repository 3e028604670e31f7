"""One rank of a prediction: an evaluation of a checkpoint, whose rows go to rank 0 at each step."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Mapping
from typing import Any, cast

import pyarrow as pa
import torch
from torch import nn

from ray_wds.base.errors import ConfigError
from ray_wds.base.progress import Task
from ray_wds.base.sigterm import Preempted
from ray_wds.loader.loader import Loader
from ray_wds.loader.stages import options_of
from ray_wds.source.class_names import agreed_classes, class_lists
from ray_wds.training import assembly, loaders, transforms
from ray_wds.training.checkpoint import CheckpointFile
from ray_wds.training.config_record import plain
from ray_wds.training.group import Group
from ray_wds.training.losses import IGNORED_LABEL
from ray_wds.training.named import named_parameters, resolve, takes
from ray_wds.training.objective import (
    BatchResult,
    Keys,
    MicroBatch,
    OwnObjective,
    PairObjective,
    is_pair,
    logits_in,
)
from ray_wds.training.predict_rows import Checked, are_class_labels, checked, is_text, rows_of
from ray_wds.training.trained import Trained, settings_for, without_checkpoint
from ray_wds.training.validation import Evaluator, Scorer, find_metrics

_MODEL_KEYS = ("model", "model_args")
_NO_LOSS = torch.zeros(())  # stands in where there is only an output


class Predictor:
    """Builds the checkpoint's model, or without one the model that is given, and runs it."""

    def __init__(
        self,
        file: CheckpointFile | None,
        shards: Any,
        changes: Mapping[str, Any],
        ema: bool | None,
        trust: bool,
        group: Group,
    ) -> None:
        self._group = group
        self._parts, changes = (file.parts(), changes) if file else without_checkpoint(changes)
        settings = settings_for(self._parts, shards, changes, trust)
        self.config = config = settings.config
        self._lacks_loss, self._takes_groups = settings.lacks_loss, settings.takes_groups
        for notice in settings.notices:
            group.say(notice, logging.WARNING)
        self._trained = trained = Trained(config, file, ema, group)
        self._origin = trained.file.origin if trained.file else plain(config.model)
        declared = group.from_first(lambda: transforms.declared_normalising(config, trained.model))
        self._normalising = trained.file.normalising() if trained.file else declared
        self._objective = assembly.new_objective(config, group)
        self._objective.loss.load_state_dict(self._parts.get("loss", {}))
        if isinstance(self._objective, OwnObjective):
            self._objective.default_loss = _NO_LOSS
        self._loader = self._new_loader()
        self.classes = group.from_first(self._check_classes)

    def run(self, write: Callable[[pa.Table], None] | None) -> dict[str, float]:
        """Return the scores of the samples that had labels. Every rank must call this.

        On rank 0, `write` gets every sample's row: in the source's order, if its shards are local.
        """
        config, group, loader = self.config, self._group, self._loader
        total = len(loader.source) if group.is_first else 0
        weights = f"{self._trained.which} of {self._origin}"
        group.say(f"Predicting with the {weights}, on {group.describe()}. Samples: {total:,}.")
        task = Task("Predicting", total, "samples", log_every_s=config.log_every_s)
        scorer = Scorer(find_metrics(config.metrics), group)

        def eval_step(passes: list[MicroBatch]) -> None:
            tables = []
            for given, _, keys in (each for each in passes if each.samples):
                batch = _as_checked(given)
                found = self._run(model, batch.whole, keys, scorer)  # whole, as in validation
                if write and found[0] is None:
                    raise ConfigError("predict needs compute_loss to return an 'output'.")
                if write and batch.singles is None:
                    tables.append(rows_of(keys, *found))
                elif write and batch.singles:
                    for key, single in zip(keys, batch.singles, strict=True):
                        if single is not None:
                            tables.append(rows_of([key], *self._run(model, single, [key], None)))
            for table in itertools.chain(*group.gather(tables)) if write else ():
                write(table)  # type: ignore[misc]

        def after_step(*_: int) -> None:
            task.advance(loader.batch_info.global_samples)

        with contextlib.closing(loader):
            model = self._ready_model(loader.peek()[0])
            evaluator = Evaluator(model, self._objective, loader, group, config.seed)
            if not evaluator.run(eval_step, after_step):
                raise Preempted
        scores = scorer.over_ranks("val")
        skipped = 0 if evaluator.is_idle else loader.skipped_samples
        totals = group.sum_by_name({"skipped": skipped, "lack_loss": self._lacks_loss})
        if totals["lack_loss"]:
            del scores["val_loss"]
        if not scores["val_samples"]:
            group.say("There are no metrics: no sample had a label that fits the output.")
            scores = {}
        return scores | ({"skipped_samples": int(totals["skipped"])} if totals["skipped"] else {})

    def _run(
        self, model: nn.Module, batch: Any, keys: Keys, scorer: Scorer | None
    ) -> tuple[Any, Any, bool]:
        """Return the output, the labels, and whether the output is a score for each class."""
        objective, samples, result = self._objective, len(keys), None
        inputs, target = cast(Any, batch if is_pair(batch) else (batch, None))
        labelled = None  # which samples are, unless all
        if self._may_lack_labels(target) and bool((target < 0).any()):
            labelled = target >= 0
            samples = int(labelled.sum())
        if isinstance(objective, PairObjective):
            raw = objective.forward(self._called_for(model, inputs), inputs)
            output = logits_in(raw)
            is_classifier = self._is_classifier(output, is_models_own=True)
            if are_class_labels(target) and is_classifier:
                _check_labels(target, output.shape[1], keys, objective.loss.ignored_label)
            elif are_class_labels(target) and objective.loss.cross_entropy:
                samples = 0  # features, of which a cross-entropy means nothing
            if is_text(output) and target is not None:  # for metrics such as a word error rate
                result = BatchResult(_NO_LOSS, samples, {}, output, target, samples)
            elif scorer and samples and target is not None:
                scored = (raw, target) if labelled is None else (output[labelled], target[labelled])
                result = objective.loss_and_metrics(*scored, samples, top=True)
        else:  # `compute_loss` gives the output, so it gets a label for every sample
            filled = batch if labelled is None else (inputs, target.clamp(min=0))
            result = objective.eval_step(model, filled, len(keys))
            output = result.output
            is_classifier = self._is_classifier(output, result.is_models_own)
            if labelled is None:
                target = result.target
            elif samples:
                some = inputs[labelled], target[labelled]
                result = objective.eval_step(model, some, samples)
        if scorer and samples and result is not None:
            self._lacks_loss |= result.loss is _NO_LOSS
            scorer.add(result, samples)
        return output, target, is_classifier

    def _called_for(self, model: nn.Module, inputs: Any) -> Callable[[Any], Any]:
        """Without the run's `compute_loss`, a dict gives keywords if the model names them."""
        is_for_loss = self._parts["config"].get("compute_loss") and isinstance(inputs, Mapping)
        names = list(inputs) if is_for_loss else []
        is_named = any(name in named_parameters(model) for name in names)
        if is_named and all(takes(model, name) for name in names):
            return lambda batch: model(**batch)
        return model

    def _may_lack_labels(self, target: Any) -> bool:
        """Test sets often have the label -1, and the preset gives a negative one for none."""
        has_classes = self._has_preset or self._objective.loss.cross_entropy is not None
        return has_classes and are_class_labels(target)

    def _is_classifier(self, output: Any, is_models_own: bool) -> bool:
        """It takes a score for each class, and a sign that the run has used them as such."""
        if not (isinstance(output, torch.Tensor) and output.ndim == 2 and output.shape[1] > 1):
            return False
        config, saved = self.config, self._parts["config"]
        fits = output.shape[1] in (config.num_classes, len(self.classes))
        has_runs_loss = not (self._lacks_loss or saved.get("compute_loss"))
        if self._objective.loss.cross_entropy and has_runs_loss:
            return fits or all(plain(getattr(config, key)) == saved.get(key) for key in _MODEL_KEYS)
        had_accuracy = not {"train_acc", "val_acc"}.isdisjoint(self._parts["metrics"])
        return fits and (had_accuracy or (self._has_preset and is_models_own))

    def _new_loader(self) -> Loader:
        config, group = self.config, self._group
        transform: Any = transforms.unchecked_transform(config, False, self._normalising)
        self._has_preset = "missing_label" in options_of(transform)
        if self._has_preset:
            transform = transform.with_options(num_classes=None, missing_label=IGNORED_LABEL)
        source = loaders.source_for(config, train=False)
        if source.shard_list.is_grouped:
            raise ConfigError(
                "predict writes a row for each sample. Give it shards without groups."
            )
        options: dict[str, Any] = {"transform": transform, "with_keys": True}
        named = config.val_collate_fn or config.collate_fn
        if named or self._takes_groups:
            collate = resolve("collate_fn", named or list)
            options["collate_fn"] = functools.partial(checked, collate, self._takes_groups)
        size = loaders.first_global_batch(config, group.size)
        return loaders.val_loader(config, source, group, size, **options)

    def _ready_model(self, example: Any) -> nn.Module:
        config, model, device = self.config, self._trained.model, self._group.device
        example = _as_checked(example).whole
        if config.compute_loss is None and not is_pair(example):
            example = example, None
        assembly.make_ready(config, model, self._objective, example, device)
        self._trained.load()
        assembly.compile_if_asked(config, model)
        return model

    def _check_classes(self) -> list[Any]:
        trained_on = self._parts.get("data", {}).get("classes", [])
        lists = {self._origin: trained_on} | class_lists(self._loader.source.shard_list)
        try:
            return agreed_classes(lists)
        except ConfigError as error:
            if self._has_preset and trained_on:
                raise
            self._group.say(str(error), logging.WARNING)
            return list(trained_on)


def _as_checked(batch: Any) -> Checked:
    return batch if isinstance(batch, Checked) else Checked(batch)


def _check_labels(labels: torch.Tensor, classes: int, keys: Keys, ignored: int) -> None:
    for label, (key, shard) in zip(labels.tolist(), keys, strict=False):
        if label >= classes and label != ignored:
            raise ConfigError(
                f"The label {label} of sample {key} in {shard} is outside the model's {classes} "
                "classes. To predict without labels, name a label_field that no sample has."
            )
