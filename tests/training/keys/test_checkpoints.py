"""Checkpoints are stored while training goes on, and may leave out what is frozen."""

import errno
import os
import random
import sys
import threading

import pytest
import safetensors.torch
import torch
from torch import nn

from ray_wds import CheckpointError, ConfigError, predict, train_loop
from ray_wds.storage import buckets
from tests.support.processes import on_ranks
from tests.support.runs import checkpoints, load
from tests.support.servers import uploads_of
from tests.support.small_runs import AfterStep
from tests.training.keys.towers import CONTRASTIVE, Towers
from tests.training.keys.toy import EPOCH, by_hand


def test_training_goes_on_during_a_write_and_the_checkpoint_is_of_its_step(train, monkeypatch):
    trained_on, save = threading.Event(), torch.save
    monkeypatch.setattr(torch, "save", lambda *given: trained_on.wait(60) and save(*given))
    seen = {}

    def look(run):
        seen[run.step] = len(checkpoints("storage/run"))
        if run.step == 6:
            trained_on.set()

    run = train(checkpoint_every_steps=4, callbacks=[AfterStep(look)])
    assert (seen[5], seen[6], run.saved_steps) == (0, 0, [4, 6])
    first = load(checkpoints(run.folder)[0])
    torch.testing.assert_close(first["model"], by_hand(EPOCH[:4]).state_dict(), rtol=0, atol=1e-6)


def test_a_failed_write_stops_every_rank_before_the_next_checkpoint(train):
    def run():
        def fail(_):
            raise OSError(errno.ENOSPC, "full")

        os.fsync, steps = fail, []
        keys = {"steps_per_epoch": 10_000, "checkpoint_every_steps": 2000}
        with pytest.raises(CheckpointError, match="No space left on device"):
            train(**keys, callbacks=[AfterStep(lambda run: steps.append(run.step))])
        return steps[-1]

    first, second = on_ranks(2, run)
    assert 2000 < first == second < 4000


def test_a_failing_step_lets_the_pending_checkpoint_arrive(train, monkeypatch):
    failed, save = threading.Event(), torch.save
    monkeypatch.setattr(torch, "save", lambda *given: failed.wait(60) and save(*given))

    def fail(run):
        if run.step == 5:
            failed.set()
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(checkpoint_every_steps=4, callbacks=[AfterStep(fail)])
    assert load("storage/run")["progress"]["step"] == 4


def die_at_line(number):
    """Kill this process at its nth line of ray_wds's training code, in whichever thread."""
    left = [number]

    def trace(frame, event, _):
        left[0] -= event == "line"
        if left[0] == 0:
            os.kill(os.getpid(), 9)
        return trace if "ray_wds/training" in frame.f_code.co_filename else None

    return trace


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_after_kills_at_20_moments_the_run_ends_bit_identical(train, tmp_path, strategy):
    keys = CONTRASTIVE | {"model_args": {"dropout": 0.3}, "optimizer": "adamw", "lr": 0.01}
    keys |= {"strategy": strategy, "global_batch_size": 8, "grad_accum_steps": 2, "shuffle": True}
    keys |= {"ema_decay": 0.9, "max_steps": 160, "checkpoint_every_steps": 2}
    keys |= {"best_metric": "train_loss", "keep_checkpoints": 2}
    on_ranks(2, lambda: train(**keys, name="unbroken").metrics)

    def killed(rank, install, line):
        def arm(run):
            if run.rank == rank and not armed:
                armed.append(install(die_at_line(line)))

        armed = []
        train(**keys, callbacks=[AfterStep(arm)])

    draw, steps = random.Random(0), []
    for moment in range(20):  # Every other one is in the thread that stores a checkpoint.
        where = (draw.randrange(2), sys.settrace, draw.randrange(1, 9000))
        if moment % 2:
            where = (0, threading.settrace, draw.randrange(1, 400))
        with pytest.raises((AssertionError, RuntimeError), match=r"a rank died|onnection|gloo"):
            on_ranks(2, lambda where=where: killed(*where))
        steps += [load(each)["progress"]["step"] for each in checkpoints("storage/run")[-1:]]
    assert len(set(steps)) >= 10
    on_ranks(2, lambda: train(**keys).metrics)
    for folder in ("", "best"):
        ours, unbroken = (
            load(tmp_path / "storage" / name / folder) for name in ("run", "unbroken")
        )
        for part in ("model", "ema", "loss"):
            torch.testing.assert_close(ours[part], unbroken[part], rtol=0, atol=0)
        torch.testing.assert_close(
            ours["optimizer"]["state"], unbroken["optimizer"]["state"], rtol=0, atol=0
        )


@pytest.mark.parametrize("kind", ["s3", "gs"])
@pytest.mark.parametrize("refuses_copies", [False, True])
def test_the_best_is_uploaded_once_if_the_store_copies(images, request, kind, refuses_copies):
    server = request.getfixturevalue(kind)
    sent = uploads_of(server, refuses_copies)
    train_loop(images | {"storage_path": server.bucket, "name": "a b", "best_metric": "val_loss"})
    assert sent == ["best", *["checkpoint_000000008"] * refuses_copies]
    stored = server.objects()
    assert stored["a b/best/checkpoint.pt"] == stored["a b/checkpoint_000000008/checkpoint.pt"]


def test_a_large_best_is_copied_in_parts(images, s3, monkeypatch):
    monkeypatch.setattr(buckets.S3, "LARGEST_COPY", 1000)
    monkeypatch.setattr(buckets, "_COPIED_PART_BYTES", 4000)
    sent, note, answer = uploads_of(s3), s3.trouble, s3.answer

    def copy_part(request):
        """rclone cannot, so this uploads the range in its place."""
        span = request.headers.get("x-amz-copy-source-range")
        if span is None:
            return note(request)
        first, last = map(int, span.removeprefix("bytes=").split("-"))
        parts.append(s3.objects()["run/best/checkpoint.pt"][first : last + 1])
        return 200, {}, b"<CopyPartResult><ETag>%d</ETag></CopyPartResult>" % len(parts)

    def complete(request, name):
        if request.command != "POST" or "uploadId" not in request.path:
            return answer(request, name)
        listed.append(request.rfile.read(int(request.headers["Content-Length"])))
        return 200, {}, b"<CompleteMultipartUploadResult/>"

    parts, listed, s3.trouble, s3.answer = [], [], copy_part, complete
    train_loop(images | {"storage_path": s3.bucket, "name": "run", "best_metric": "val_loss"})
    assert (sent, b"".join(parts)) == (["best"], s3.objects()["run/best/checkpoint.pt"])
    assert len(parts) > 1
    assert listed[0].count(b"<Part>") == len(parts)
    assert b"<PartNumber>2</PartNumber><ETag>2</ETag>" in listed[0]


def probe(shift=0.0):
    model = Towers().requires_grad_(False)
    model.stem.weight.add_(shift)
    model.gate.requires_grad_()
    return model


GATE = {"gate.weight", "gate.bias"}


@pytest.mark.keys("save_frozen")
@pytest.mark.parametrize("ranks", [1, 2])
def test_frozen_parameters_are_left_out_and_found_again(train, val_shards, tmp_path, ranks):
    keys = {"model": probe, "ema_decay": 0.5, "val_shards": val_shards}
    whole = train(**keys, name="whole", epochs=2)
    on_ranks(ranks, lambda: train(**keys, save_frozen=False, strategy="fsdp").metrics)
    run = train(**keys, save_frozen=False, epochs=2)
    assert run.saved["model"].keys() == run.saved["ema"].keys() == GATE
    assert run.metrics["val_ema_loss"] == pytest.approx(whole.metrics["val_ema_loss"])
    for ema, score in ((False, "val_loss"), (True, "val_ema_loss")):
        scores = predict(run.folder, val_shards, None, ema=ema)
        assert scores["val_loss"] == pytest.approx(whole.metrics[score])
    started = train(**keys, name="next", init_from=run.folder, lr=0).saved["model"]
    torch.testing.assert_close(started, whole.saved["model"])
    with pytest.raises(CheckpointError, match=r"not the same: stem\.weight\. Give the model"):
        train(**keys, epochs=3, model_args={"shift": 1e-6})


def test_a_base_from_init_from_is_read_again(train, val_shards, tmp_path):
    safetensors.torch.save_file(
        {name: value.clone() for name, value in probe(0.5).state_dict().items()}, "base.safetensors"
    )
    keys = {"model": probe, "init_from": "base.safetensors", "val_shards": val_shards}
    whole = train(**keys, name="whole", epochs=2)
    train(**keys, save_frozen=False)
    with pytest.raises(CheckpointError, match="leaves out its frozen parameters"):
        train(**keys | {"init_from": None}, epochs=2)
    run = train(**keys, save_frozen=False, epochs=2)
    assert run.saved["model"].keys() == GATE
    scores = predict(run.folder, val_shards, None)
    assert scores["val_loss"] == pytest.approx(whole.metrics["val_loss"])

    saved = run.saved
    saved["config"]["init_from"] = "pipe:touch ran # ://"
    torch.save(saved, "tampered.pt")
    with pytest.raises(ConfigError, match="Pass that as init_from"):
        predict("tampered.pt", val_shards, None)
    assert predict("tampered.pt", val_shards, None, init_from="base.safetensors") == scores


def test_a_base_that_is_a_run_means_its_latest_also_to_predict(train, val_shards):
    base = train(
        model=Towers,
        name="base",
        val_shards=val_shards,
        best_metric="step",
        best_mode="min",
        epochs=2,
    )
    run = train(model=probe, init_from=base.folder, save_frozen=False, val_shards=val_shards)
    assert predict(run.folder, val_shards, None)["val_loss"] == pytest.approx(
        run.metrics["val_loss"]
    )


def test_a_frozen_parameter_that_changes_is_saved(train):
    def follow(run):
        run.model.stem.bias.lerp_(run.model.gate.bias.detach(), 0.1)  # as a momentum encoder does

    keys = {"model": probe, "callbacks": [AfterStep(follow)], "save_frozen": False}
    train(**keys)
    resumed, unbroken = train(**keys, epochs=2), train(**keys, epochs=2, name="unbroken")
    assert resumed.saved["model"].keys() == GATE | {"stem.bias"}
    torch.testing.assert_close(resumed.saved["model"], unbroken.saved["model"], rtol=0, atol=0)


def test_a_transposed_weight_has_another_digest(train):
    def factory(turned=False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(1, 3), nn.Linear(3, 3))
        model[2].weight = nn.Parameter(model[2].weight.T if turned else model[2].weight, False)
        return model

    train(model=factory, save_frozen=False, lr=0.001)
    with pytest.raises(CheckpointError, match=r"not the same: 2\.weight"):
        train(model=factory, model_args={"turned": True}, epochs=2)


def test_a_frozen_weight_that_is_not_finite_is_never_saved(train):
    def spoil(run):
        if run.step == 6:
            run.model.stem.bias.fill_(float("nan"))

    with pytest.raises(FloatingPointError, match="The weights are not finite"):
        train(model=probe, callbacks=[AfterStep(spoil)])
    assert not checkpoints("storage/run")


def test_a_runs_folder_means_its_checkpoint_although_it_holds_safetensors_too(train):
    first = train(model=Towers, name="first")
    others = {name: value + 1 for name, value in first.saved["model"].items()}
    safetensors.torch.save_file(others, first.folder / "model.safetensors")
    started = train(model=Towers, init_from=first.folder, lr=0)
    torch.testing.assert_close(started.saved["model"], first.saved["model"], rtol=0, atol=0)
