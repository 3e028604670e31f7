"""SIGTERM without Ray: all ranks checkpoint at one step, and the run continues exactly."""

import json
import logging
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from ray_wds import build_model, train_loop
from ray_wds.launch import loop
from tests.support.preemption import HELD_LOSS, held_command
from tests.support.processes import flags, free_port, on_ranks
from tests.support.runs import assert_same_weights, checkpoints, load

RANDOM = {"model": "small_cnn", "preset": "cifar", "image_size": 8, "lr_schedule": "cosine"}


def terminate_this_rank():
    os.kill(os.getpid(), signal.SIGTERM)


def loss_that_terminates(rank, call, training=True):
    """Return cross-entropy that sends its rank a SIGTERM at a call in training or validation."""
    calls = []

    def loss(output, target):
        if torch.is_grad_enabled() == training:
            calls.append(None)
            if len(calls) == call and (dist.get_rank() if dist.is_initialized() else 0) == rank:
                terminate_this_rank()
        return torch.nn.functional.cross_entropy(output, target)

    return loss


def stopped(config):
    """Train until SIGTERM, and return the exit status, the step and the last line logged."""
    lines = [None]
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("ray_wds").addHandler(handler)
    with pytest.raises(SystemExit) as stop:
        train_loop(config)
    return stop.value.code, stop.value.step, lines[-1]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_stop_together_at_any_moment_and_end_as_an_unbroken_run(config, tmp_path, strategy):
    config |= {"strategy": strategy}
    config |= RANDOM | {"epochs": 4, "global_batch_size": 6, "trackers": ["jsonl"]}

    def model_that_terminates(num_classes):
        if dist.get_rank() == 1:
            terminate_this_rank()
        return build_model("small_cnn", num_classes)

    def run():
        train_loop(config | {"name": "unbroken"})
        stops = [
            stopped(config | {"model": model_that_terminates}),
            stopped(config | {"loss": loss_that_terminates(1, 3)}),
            stopped(config | {"loss": loss_that_terminates(1, 1, training=False)}),
        ]
        dist.barrier()
        cut_short = load(tmp_path / "run")["metrics"]
        flush = os.fsync
        os.fsync = lambda fd: terminate_this_rank() or flush(fd)
        stops.append(stopped(config))
        os.fsync = flush
        train_loop(config)
        return stops, cut_short

    (first, cut_short), (second, _) = on_ranks(2, run)
    assert [stop[:2] for stop in first] == [stop[:2] for stop in second]
    assert {status for status, _, _ in first} == {143}
    starting, stepping, validating, storing = (step for _, step, _ in first)
    assert (starting, validating) == (0, 17)
    assert 17 <= storing <= 34  # Training goes on while a checkpoint is stored.
    assert 2 <= stepping < 17
    assert first[1][2] == (
        f"Stopped by SIGTERM at step {stepping}, which has a checkpoint. "
        "To continue, run it again with name='run'."
    )
    assert (cut_short["step"], "val_loss" in cut_short) == (17, False)

    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    assert load(tmp_path / "run")["progress"]["iteration"] == 4

    def validations(name):
        rows = map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())
        return [(row["step"], row["val_loss"]) for row in rows if "val_loss" in row]

    assert validations("run") == validations("unbroken")


def test_the_programs_handler_runs_after_the_checkpoint_and_a_new_name_is_told(config, tmp_path):
    def run():
        seen = []

        def handler(*_):
            seen.extend(load(path)["metrics"]["step"] for path in tmp_path.glob("*/*/*.pt"))

        signal.signal(signal.SIGTERM, handler)
        stop = stopped(config | {"name": None, "loss": loss_that_terminates(0, 3)})
        return stop, seen, signal.getsignal(signal.SIGTERM) is handler

    (status, step, line), seen, is_restored = on_ranks(1, run)[0]
    (folder,) = tmp_path.iterdir()
    assert (status, step, seen, is_restored) == (143, 3, [3], True)
    assert line.endswith(f"name={folder.name!r}.")


def test_an_ignored_sigterm_and_a_loop_in_a_thread_are_left_alone(config):
    def run():
        with ThreadPoolExecutor(1) as pool:
            in_thread = pool.submit(train_loop, config).result()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ignoring = train_loop(config | {"epochs": 2, "loss": loss_that_terminates(0, 3)})
        return in_thread["step"], ignoring["step"]

    assert on_ranks(1, run) == [(8, 16)]


def test_a_start_that_takes_long_is_left(config, tmp_path):
    def endless_model(num_classes):
        terminate_this_rank()
        time.sleep(3600)

    def run():
        loop._START_UP_PATIENCE_S = 0.1
        return stopped(config | {"model": endless_model})

    status, _, line = on_ranks(1, run)[0]
    assert (status, line.partition(".")[0]) == (143, "Stopped by SIGTERM before training began")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_torchrun_passes_sigterm_on_and_the_name_is_quoted(config, tmp_path):
    config |= {"name": "my run", "steps_per_epoch": 10**9, "loss": HELD_LOSS}
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    command = [*torchrun, "-m", "ray_wds", "train", *flags(config)]
    with held_command(command, tmp_path, ranks=2) as (process, _):
        process.terminate()
        output = process.communicate(timeout=100)[0]
    (saved,) = checkpoints(tmp_path / "my run")
    told = (
        f"Stopped by SIGTERM at step {load(saved)['metrics']['step']}, which has a checkpoint. "
        "To continue, run the same command with --name 'my run'\n"
    )
    assert output.count(told) == 1
    assert "[rank" not in output  # which begins each line of a rank's traceback
    assert process.returncode != 0
