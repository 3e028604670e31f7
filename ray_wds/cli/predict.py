"""`ray-wds predict`."""

from typing import Any

from ray_wds.base.errors import ConfigError
from ray_wds.base.values import format_count
from ray_wds.cli import settings
from ray_wds.cli.flags import Flags, flag_of
from ray_wds.cli.output import say, table
from ray_wds.training.config_keys import OF_THE_JOB, PREDICT_KEYS, same_shards

POSITIONALS = {
    "checkpoint": (str, "A checkpoint or a run's folder; or None, with --model."),
    "shards": (tuple[str, ...], "Patterns, folders, URLs or an index."),
}
_DEFAULT_HINTS = dict.fromkeys(PREDICT_KEYS - set(OF_THE_JOB), "(default: the checkpoint's)") | {
    "num_workers": "(default: this process, without Ray)"
}


def main(arguments: list[str]) -> None:
    options, flags, file = settings.parse_with_file(
        settings.PredictOptions, "predict", arguments, PREDICT_KEYS, POSITIONALS, _DEFAULT_HINTS
    )
    changes = settings.given_values(flags, _for_predicting(file, flags["shards"]), PREDICT_KEYS)
    from ray_wds.launch.jobs import Prediction

    prediction = Prediction(
        checkpoint=None if flags["checkpoint"] in ("None", "none") else flags["checkpoint"],
        shards=flags["shards"],
        output=options.output,
        ema=options.ema,
        trust=options.trust,
        changes=changes,
    )
    if not prediction.runs_on_ray(options):
        _refuse_flags_for_ray(flags)
    summary = prediction.run(options)
    if summary is None:
        return
    if summary.metrics:
        table(["metric", "value"], summary.metrics.items())
        say()
    if summary.worst_classes:
        table(["worst classes", "accuracy", "samples", "most taken for"], summary.worst_classes)
        say()
    say(f"Wrote {format_count(summary.rows, 'prediction')} to {summary.output}")


def _for_predicting(file: settings.File, shards: Any) -> settings.File:
    """Leave out what a file that also serves `train` and `tune` says only about those."""
    file, of_training = settings.without_searched(file), []
    if "train_shards" in file:
        of_training.append("global_batch_size")  # It may be for many ranks and passes.
        if "val_shards" not in file or not same_shards(file["val_shards"].value, shards):
            of_training.append("val_select")
        if "counts" in file and str(file["counts"].value).lower() not in ("false", "no", "off"):
            of_training.append("counts")
    return {key: setting for key, setting in file.items() if key not in of_training}


def _refuse_flags_for_ray(flags: Flags) -> None:
    from ray_wds.launch.jobs import under_torchrun

    names = ["address", "max_failures", "wait_for_nodes"]
    if not under_torchrun():
        names.append("backend")
    for name in filter(flags.get, names):
        raise ConfigError(
            f"{flag_of(name)} is for predicting on Ray. Leave it out, or run with --num-workers "
            "and without torchrun."
        )
