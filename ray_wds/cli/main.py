"""Picks the subcommand, and turns the errors a user can act on into one line."""

import contextlib
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Sequence

from ray_wds import __version__
from ray_wds.base import sigterm
from ray_wds.base.errors import printable, unknown
from ray_wds.cli.output import CurrentStderr, progress_bar
from ray_wds.training.errors import USER_ERRORS

COMMANDS = {
    "demo": "Pack a small data set and train on it with two workers.",
    "train": "Train a model from shards, on Ray or under torchrun.",
    "tune": "Sweep training settings with Ray Tune.",
    "predict": "Write a trained model's predictions for shards, and score them.",
    "export": "Write a trained model as a folder for transformers, timm or peft.",
    "plot": "Draw the curves of a run or a sweep.",
    "pack": "Write shuffled shards from an image folder or a torchvision data set.",
    "map": "Write new shards from a function of each sample, on cores or on Ray.",
    "index": "Write the shards' counts to a file, so that no one has to scan them.",
    "select": "Filter, split or pack samples, and write that view to a file.",
    "inspect": "Show what shards hold, and find what is bad.",
    "simulate": "Show what each rank would get, beside webdataset's modes.",
    "bench": "Measure the loader on your shards, by stage and worker count.",
}
# On SIGTERM, these have work to save or a Ray to shut down.
_CATCH_SIGTERM = ("demo", "train", "tune", "predict")


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "--version"):
        sys.stdout.write(f"ray-wds {__version__}\n" if command == "--version" else _usage())
        return 0
    logging.basicConfig(format="%(message)s", handlers=[CurrentStderr()])
    logging.getLogger("ray_wds").setLevel(os.environ.get("RAY_WDS_LOG", "INFO").upper())
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"  # type: ignore[assignment]
    try:
        if command not in COMMANDS:
            raise unknown("command", command, COMMANDS)
        catching = sigterm.caught() if command in _CATCH_SIGTERM else contextlib.nullcontext()
        with catching, progress_bar():
            return importlib.import_module(f"ray_wds.cli.{command}").main(rest) or 0
    except sigterm.Preempted:
        return int(sigterm.EXIT_STATUS)
    except USER_ERRORS as error:
        sys.stderr.write(f"error: {printable(str(error))}\n")
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _usage() -> str:
    rows = "".join(f"  {name:<10}{text}\n" for name, text in COMMANDS.items())
    return (
        "usage: ray-wds COMMAND [OPTIONS]\n\nTrain PyTorch models from WebDataset shards.\n\n"
        f"{rows}\n`ray-wds COMMAND --help` lists a command's options.\n"
    )
