"""What only a GPU can show. None of it needs Ray."""

import os
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves

from ray_wds import Loader, decode, map_shards, predict, train_loop
from ray_wds.launch.devices import start_process_group
from ray_wds.training.group import Group, loaded_once
from ray_wds.vision import ImageClassification, Images
from tests.support.processes import on_ranks
from tests.support.runs import assert_same_weights, checkpoints, load
from tests.support.shards import write_images, write_shards
from tests.support.small_runs import AfterStep
from tests.training.keys import towers, toy
from tests.vision.test_followers import FOLLOWERS, scenes

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]
GPU = torch.device("cuda", 0)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("gpu"), [70, 58], side=32)


@pytest.fixture
def config(shards, tmp_path):
    data = {"train_shards": shards, "val_shards": shards, "preset": "cifar", "num_classes": 3}
    place = {"storage_path": tmp_path, "name": "run", "trackers": []}
    return data | place | {"model": "small_cnn", "batch_size": 16, "lr": 0.03, "use_gpu": True}


def loader(shards, **options):
    return Loader(shards, 16, shuffle=True, transform=ImageClassification("cifar", True), **options)


def keep_busy():
    """Queue about a second of work on the current stream."""
    torch.cuda._sleep(2_000_000_000)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_batches_equal_the_cpus_also_from_workers_forked_after_cuda_began(shards, num_workers):
    keep_busy()  # so that a buffer that is used again too soon would show
    on_gpu = list(loader(shards, device=GPU, num_workers=num_workers))
    assert {tensor.device for batch in on_gpu for tensor in batch} == {GPU}
    torch.testing.assert_close(on_gpu, list(loader(shards)), check_device=False)


def test_views_and_what_follows_them_reach_the_device(tmp_path):
    source = scenes(tmp_path)
    followers = FOLLOWERS | {"fields": ["__crop__"], "views": [{"size": 32, "n": 2}, {"size": 16}]}
    options = {"transform": Images(train=True, **followers), "num_workers": 1}
    on_gpu, on_cpu = (list(Loader(source, 4, device=d, **options)) for d in (GPU, None))
    assert {tensor.device for tensor in tree_leaves(on_gpu)} == {GPU}
    torch.testing.assert_close(on_gpu, on_cpu, check_device=False)


def test_a_transfer_is_from_pinned_memory_and_does_not_wait_for_the_running_step(shards):
    on_gpu = loader(shards, device=GPU, num_workers=1)
    copier, pinned = on_gpu._pipeline._copier, []
    own_copy = copier.own_copy

    def noting(array):
        pinned.append((tensor := own_copy(array)).is_pinned())
        return tensor

    copier.own_copy = noting
    list(on_gpu)  # The allocators then have their memory, and need not wait for the device.
    torch.cuda.synchronize()
    batches = iter(on_gpu)
    keep_busy()
    next(batches)
    copier._stream.synchronize()
    assert not torch.cuda.current_stream().query()
    assert set(pinned) == {True}


def test_a_loader_pickles_after_it_has_used_its_stream(shards):
    used = loader(shards, device=GPU)
    list(used)
    torch.testing.assert_close(list(pickle.loads(pickle.dumps(used))), list(used))


class Watched(nn.Sequential):
    """Notes how its convolution was run."""

    def __init__(self, num_classes):
        pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, num_classes)
        super().__init__(nn.Conv2d(3, 8, 3), *pooled)
        self[0].register_forward_hook(self.note)

    def note(self, layer, inputs, output):
        is_last = inputs[0].is_contiguous(memory_format=torch.channels_last)
        self.seen = output.dtype, output.device, is_last


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("amp", "dtype"), [(None, torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_each_precision_and_layout_learns(config, amp, dtype, channels_last, tmp_path):
    model = Watched(3)
    keys = {"amp": amp, "channels_last": channels_last, "model": lambda: model, "clip_grad": 5}
    metrics = train_loop(config | keys | {"epochs": 10, "lr": 0.2})
    assert model.seen == (dtype, GPU, channels_last)
    assert metrics["val_acc"] > 0.8
    assert bool(load(tmp_path / "run")["scaler"]) == (amp == "fp16")


def without_dropout(num_classes):
    pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, num_classes)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), *pooled)


def test_compile_gives_the_eager_loss_and_a_bare_checkpoint(config, tmp_path):
    keys = {"model": without_dropout, "max_steps": 3, "tf32": False}
    eager = train_loop(config | keys | {"name": "eager"})
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled = train_loop(config | keys | {"compile": True})
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert compiled["val_loss"] == pytest.approx(eager["val_loss"], rel=0.01)
    assert load(tmp_path / "run")["model"].keys() == load(tmp_path / "eager")["model"].keys()


def with_dropout(num_classes):
    """Pooling to a size other than 1, as small_cnn does, has no deterministic backward pass."""
    return without_dropout(num_classes).insert(4, nn.Dropout(0.1))


@pytest.mark.parametrize("amp", [None, "fp16"])
def test_resuming_and_predicting(config, amp, tmp_path):
    keys = {"epochs": 2, "checkpoint_every_steps": 3, "ema_decay": 0.9, "amp": amp}
    keys["model"] = with_dropout
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        metrics = train_loop(config | keys)
        start = checkpoints(tmp_path / "run")[1]
        train_loop(config | keys | {"name": "resumed", "resume_from": start})
        predicted = predict(tmp_path / "run", config["val_shards"], None, use_gpu=True)
    assert_same_weights(tmp_path / "run", tmp_path / "resumed", tolerance=1e-3 if amp else 1e-5)
    assert predicted["val_loss"] == pytest.approx(metrics["val_loss"], rel=1e-3)


@pytest.fixture
def nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.cuda.set_device(GPU)
    start_process_group("nccl", dist.FileStore(str(tmp_path / "store"), -1), 0, 1, 60)
    yield
    dist.destroy_process_group()


def test_nccl_takes_each_of_our_collectives(nccl):
    group = Group(GPU)
    group.size = 2  # A lone rank would skip them.
    turned = torch.arange(12.0, device=GPU).view(3, 4).T
    group.copy_from_first([turned, turned > 3, turned.long()])
    assert group.maxima([True, 0.5]) == [1, 0.5]
    assert torch.equal(loaded_once(group, lambda: {"x": turned.cpu()})["x"], turned.cpu())


def test_training_under_nccl_with_ddp(nccl, config, monkeypatch):
    from ray_wds.training.strategy import Strategy

    wrap, wrapped = Strategy.wrap, []

    def as_one_of_two(strategy, *arguments):
        strategy._group.size = 2
        wrapped.append(wrap(strategy, *arguments))
        strategy._group.size = 1
        return wrapped[-1]

    monkeypatch.setattr(Strategy, "wrap", as_one_of_two)
    keys = {"epochs": 6, "grad_accum_steps": 2, "sync_bn": True, "process_group_timeout_s": 99}
    keys |= {"model": without_dropout, "channels_last": True, "lr": 0.2}
    assert train_loop(config | keys)["train_acc"] > 0.8
    assert isinstance(wrapped[0], nn.parallel.DistributedDataParallel)


def test_a_fused_optimizer_resumes_in_another_memory_format(config, tmp_path):
    keys = {"model": without_dropout, "amp": "fp16", "max_steps": 8, "checkpoint_every_steps": 4}
    train_loop(config | keys)
    start = checkpoints(tmp_path / "run")[0]
    train_loop(config | keys | {"name": "resumed", "resume_from": start, "channels_last": True})
    assert_same_weights(tmp_path / "run", tmp_path / "resumed", tolerance=2e-3)


@pytest.mark.parametrize("workers", [0, 1])
def test_odd_tensors_reach_the_device(shards, workers):
    def collate(_):
        packed = nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])
        return torch.ones(1, 4).expand(3, 4), torch.eye(3).to_sparse(), packed

    batches = Loader(shards, 4, collate_fn=collate, device=GPU, num_workers=workers)
    expanded, sparse, packed = next(iter(batches))
    assert [each.device for each in (expanded, sparse, packed.data)] == [GPU] * 3
    assert (expanded.sum(), sparse.sum(), packed.batch_sizes.device.type) == (12, 3, "cpu")


def test_map_shards_shares_a_gpu_although_this_process_has_used_it(shards, tmp_path):
    class Noise:
        def __init__(self):
            self.weight = torch.randn(4, device="cuda")

        def __call__(self, samples):
            return [{"npy": self.weight + torch.randn(4, device="cuda")} for _ in samples]

    torch.ones(1, device=GPU)
    options = {"batch_size": 16, "use_gpu": True, "num_gpus_per_worker": 0.5}
    one, two = (
        map_shards(shards, Noise, tmp_path / str(n), num_workers=n, **options) for n in (1, 2)
    )
    values = [[tuple(decode(sample)["npy"]) for sample in made] for made in (one, two)]
    assert values[0] == values[1] and len(set(values[0])) == 128


def on_gpus(function):
    """Run it on two GPUs over NCCL. A single GPU is shared by two ranks, which only Gloo allows."""

    def on_rank():
        rank, count = dist.get_rank(), torch.cuda.device_count()
        os.environ |= {"LOCAL_RANK": str(rank % count), "NCCL_SOCKET_IFNAME": "lo"}
        torch.cuda.set_device(rank % count)
        if count > 1:
            store = dist.PrefixStore("nccl", dist.group.WORLD.get_group_store())
            dist.destroy_process_group()
            start_process_group("nccl", store, rank, 2, 120)
        return function()

    return on_ranks(2, on_rank)


@pytest.fixture
def towers_config(config, tmp_path):
    shards = write_shards(tmp_path / "numbers", [24])
    keys = {"train_shards": shards, "val_shards": shards, "transform": toy.numbered, "lr": 0.1}
    keys |= {"batch_size": None, "global_batch_size": 11, "shuffle": False, "loader_workers": 0}
    return config | towers.CONTRASTIVE | keys | {"tf32": False, "clip_grad": 0.5}


@pytest.mark.parametrize("passes", [1, 4])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_global_loss_on_two_ranks_is_plain_pytorchs(towers_config, tmp_path, strategy, passes):
    keys = {"strategy": strategy, "grad_accum_steps": passes, "activation_checkpointing": True}
    on_gpus(lambda: [train_loop(towers_config | keys | {"epochs": n}) for n in (1, 2)])
    model, *_ = towers.by_hand(towers.STEPS * 2, contrastive=True, clip=0.5)
    saved = load(tmp_path / "run")["model"]
    torch.testing.assert_close(saved, model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_fsdp_with_amp_and_an_average_is_as_ddp(towers_config, tmp_path, amp):
    keys = towers_config | {"amp": amp, "ema_decay": 0.5, "epochs": 4, "optimizer": "adamw"}
    keys |= {"lr": 1e-3, "optimizer_args": {"eps": 0.01}}
    on_gpus(lambda: [train_loop(keys | {"strategy": s, "name": s}) for s in ("ddp", "fsdp")])
    ddp, fsdp = (load(tmp_path / name) for name in ("ddp", "fsdp"))
    assert fsdp["scaler"] == ddp["scaler"]
    torch.testing.assert_close(fsdp["ema"], ddp["ema"], rtol=0, atol=1e-4)


def test_both_runs_of_a_pass_draw_the_same_dropout_on_the_gpu(towers_config):
    seen = {False: [], True: []}

    def encode(model, batch):
        encoded = towers.encode(model, batch)
        seen[torch.is_grad_enabled()].append(encoded[0].detach())
        return encoded

    keys = {"encode": encode, "model_args": {"dropout": 0.5}, "grad_accum_steps": 2}
    train_loop(towers_config | keys | {"val_shards": None})
    torch.testing.assert_close(seen[False], seen[True], rtol=0, atol=1e-6)


def test_fsdp_holds_about_half_on_each_of_two_ranks(config):
    def peak(strategy):
        def model():
            layers = (nn.Linear(2048, 2048) for _ in range(24))
            return nn.Sequential(nn.Flatten(), nn.Linear(3072, 2048), *layers)

        keys = {"model": model, "optimizer": "adamw", "lr": 1e-5, "max_steps": 3}
        train_loop(config | keys | {"strategy": strategy, "name": strategy})
        return torch.cuda.max_memory_allocated()

    ddp, fsdp = (max(on_gpus(lambda s=strategy: peak(s))) for strategy in ("ddp", "fsdp"))
    assert fsdp < 0.65 * ddp


def test_a_checkpoint_in_the_background_holds_the_weights_of_its_step(config, tmp_path):
    keys = {"model": without_dropout, "callbacks": [AfterStep(lambda _: keep_busy())]}
    train_loop(config | keys | {"max_steps": 4, "checkpoint_every_steps": 2})
    train_loop(config | keys | {"max_steps": 2, "name": "short"})
    assert_same_weights(checkpoints(tmp_path / "run")[0], tmp_path / "short", tolerance=1e-4)
