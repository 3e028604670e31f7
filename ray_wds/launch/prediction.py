"""`predict`: finds out where it runs, and writes a model's predictions from there."""

import os
from typing import TYPE_CHECKING, Any

from ray_wds.base.errors import ConfigError
from ray_wds.base.scratch import Scratch
from ray_wds.base.values import as_optional_switch, as_switch
from ray_wds.launch.loop import enable_progress_logging
from ray_wds.training import config_keys as keys

if TYPE_CHECKING:
    from ray_wds.training.group import Group
    from ray_wds.training.predictor import Predictor
    from ray_wds.training.storage_path import StoragePath


def predict(
    checkpoint: Any,
    shards: Any,
    output: str | os.PathLike[str] | None = "predictions.parquet",
    *,
    ema: bool | None = None,
    trust: bool = False,
    **config_changes: Any,
) -> dict[str, Any]:
    """Run a trained model over shards, and write a Parquet table with one row per sample.

        metrics = predict("runs/my-run", "data/test", output="predictions.parquet")

    The columns are `key`, `shard`, `prediction` and `probability` for a classifier or else
    `output`, which may be text, and `label` if there are labels. With labels, the validation
    metrics are returned. It runs wherever `train_loop` does, and all ranks must call it.

    Args:
        checkpoint: Whatever `resume_from` takes. A run's folder means its best, or else its latest.
            With None, give `model`, and `pretrained` or `init_from` unless it loads its weights.
        shards: Anything that a `DataSource` takes, or one.
        output: A path or URL, which rank 0 writes. None computes only the metrics.
        ema: Whether to use the averaged weights. By default, if `best_metric` was theirs.
        trust: Let the checkpoint name any code, and not only our built-ins and your own.
        config_changes: Keys of `TrainConfig` that replace the checkpoint's. A lambda, an object
            or a secret must be passed again, since a checkpoint holds none.
    """
    from ray_wds.base.seeding import preserved_globals
    from ray_wds.launch.devices import check_world_size, rank_device
    from ray_wds.training.checkpointer import read_best
    from ray_wds.training.group import Group, loaded_once
    from ray_wds.training.predictor import Predictor
    from ray_wds.training.storage_path import StoragePath

    location = None if checkpoint is None else keys.as_checkpoint("checkpoint", checkpoint)
    target = None if output is None else keys.as_location("output", output)
    ema = as_optional_switch("ema", ema)
    use_gpu = as_optional_switch("use_gpu", config_changes.get("use_gpu"))
    enable_progress_logging()
    with preserved_globals(), rank_device(use_gpu) as device:
        group = Group(device)
        file = None if location is None else loaded_once(group, lambda: read_best(location))
        predictor = Predictor(file, shards, config_changes, ema, as_switch("trust", trust), group)
        check_world_size(predictor.config.num_workers)
        if target is None:
            return predictor.run(write=None)
        return _write(predictor, StoragePath.at(target), group)


def _write(predictor: "Predictor", file: "StoragePath", group: "Group") -> dict[str, Any]:
    """Run the predictor, and have rank 0 write the table, which appears whole or not at all."""
    from ray_wds.training.predict_rows import TableWriter

    group.from_first(lambda: _check_writable(file))
    with Scratch.new(file.parent.path if file.is_local and group.is_first else None) as scratch:
        writer = TableWriter(f"{scratch}/table")
        metrics = predictor.run(writer.add)

        def publish() -> None:
            with file.parent.as_checkpoint_error("write to"):
                writer.finish({"metrics": metrics, "classes": predictor.classes})
                file.parent.store(f"{scratch}/table", file, may_move=True)

        group.from_first(publish)
    return metrics


def _check_writable(file: "StoragePath") -> None:
    if file.name.lower().endswith((".csv", ".tsv", ".json", ".jsonl", ".txt", ".npy")):
        raise ConfigError(
            f"predict writes Parquet, so {file.name} would mislead. End it in .parquet."
        )
    if file.exists() and not file.is_file():
        raise ConfigError(f"output is the folder {file}. Name a file, such as predictions.parquet.")
    file.parent.check_writable()
