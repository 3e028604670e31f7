"""The public names and the commands' flags, each of which is a promise to every later release."""

import dataclasses
import inspect
import pickle
import pickletools
import re

import pytest

import ray_wds
import ray_wds.media
import ray_wds.vision
from ray_wds.cli.main import COMMANDS, main
from tests.support.processes import python

LABELS = "label_field num_classes missing_label"
CLIP = "fps clips scale ratio flip interpolation crop_share mean std video_field"
PUBLIC = {
    "Audio": "sample_rate seconds train fields clips audio_field",
    "AudioClassification": f"sample_rate seconds train clips audio_field {LABELS}",
    "Video": f"frames stride size train fields {CLIP}",
    "VideoClassification": f"frames stride size train {CLIP} {LABELS}",
    "CheckpointError": None,
    "ConfigError": None,
    "SampleError": None,
    "ShardError": None,
    "DataSource": "shards cache_dir cache_size counts timeout_s retries cache_key",
    "DistributedTrainableCreator": (
        "func use_gpu num_workers num_cpus_per_worker backend timeout_s scaling_config"
    ),
    "ElasticScheduler": "scheduler max_workers least_gain_s",
    "ImageClassification": (
        "preset train size scale ratio flip interpolation crop_share views mean std image_field "
        "label_field num_classes missing_label augment white"
    ),
    "Images": (
        "preset train fields augment size scale ratio flip interpolation crop_share views masks "
        "boxes paired mean std image_field white"
    ),
    "decode_rgb": "data white",
    "Loader": (
        "source batch_size global_batch_size shuffle seed transform collate_fn drop_last "
        "num_workers device on_error max_skip_share shuffle_window streams resampled "
        "steps_per_epoch rank world_size micro_batches max_micro_batch with_keys "
        "repeat_singles allow_changed_data stall_timeout_s block_size fetch_memory "
        "decoded_cache"
    ),
    "Mix": "sources weights one_per_step",
    "Stages": "",
    "TrainConfig": (
        "train_shards val_shards model num_classes preset epochs batch_size lr name "
        "train_select val_select val_split mix_weights mix_one_per_step "
        "image_size image_field label_field transform transform_args augment val_transform "
        "collate_fn val_collate_fn batch_transform mixup cutmix model_args pretrained loss "
        "compute_loss encode global_loss "
        "loss_args ema_decay max_steps global_batch_size grad_accum_steps optimizer "
        "optimizer_args momentum "
        "weight_decay no_decay layer_decay clip_grad lr_schedule warmup_epochs warmup_steps "
        "min_lr cooldown lr_milestones lr_gamma seed val_steps "
        "val_every_steps metrics best_metric best_mode patience callbacks storage_path "
        "checkpoint_every_steps checkpoint_every_s keep_checkpoints save_frozen resume_from "
        "init_from allow_changed_data trackers log_every_s loader_workers stall_timeout_s shuffle "
        "shuffle_window streams drop_last resampled steps_per_epoch on_error max_skip_share "
        "cache_dir cache_size cache_key block_size fetch_memory decoded_cache "
        "counts timeout_s retries "
        "num_workers num_cpus_per_worker use_gpu strategy shard_modules activation_checkpointing "
        "amp compile channels_last tf32 cudnn_benchmark sync_bn find_unused_parameters "
        "process_group_timeout_s"
    ),
    "build_model": "model num_classes pretrained model_args image_size",
    "decode": "sample allow_pickle images white",
    "distributed_checkpoint_dir": "step disable",
    "export": "checkpoint folder ema trust config_changes",
    "extend_sweep": "tuner num_samples epochs max_steps",
    "is_distributed_trainable": "",
    "map_shards": (
        "source function output batch_size num_workers use_gpu num_gpus_per_worker "
        "num_cpus_per_worker address wait_for_nodes overwrite allow_changed_function on_error "
        "max_skip_share stall_timeout_s seed"
    ),
    "pack": "samples folder prefix max_samples max_size shuffle seed classes",
    "predict": "checkpoint shards output ema trust config_changes",
    "report": "metrics checkpoint more",
    "train_loop": "config",
}

CLUSTER = "address wait_for_nodes backend max_failures"
SHARDS = "cache_dir cache_size cache_key"
WHERE = f"{SHARDS} where fields"
MIX = f"{WHERE} mix_weights mix_one_per_step"
IMAGES = "preset train image_size image_field label_field white transform_args"
FLAGS = {
    "demo": "folder address",
    "train": f"config {CLUSTER} {PUBLIC['TrainConfig']}",
    "tune": (
        f"config {CLUSTER} search trials scheduler grace_period reduction_factor searcher "
        f"max_workers metric time_budget_s {PUBLIC['TrainConfig']}"
    ),
    "predict": (
        f"config {CLUSTER} {SHARDS} output ema trust val_select "
        "model model_args num_classes pretrained preset "
        "image_size image_field label_field transform val_transform transform_args collate_fn "
        "val_collate_fn loss compute_loss loss_args metrics batch_size global_batch_size seed amp "
        "compile channels_last loader_workers on_error max_skip_share stall_timeout_s counts "
        "block_size fetch_memory encode init_from "
        "cache_key timeout_s retries log_every_s num_workers num_cpus_per_worker use_gpu"
    ),
    "export": (
        "config ema trust model model_args num_classes pretrained image_size seed init_from "
        "preset transform val_transform transform_args"
    ),
    "plot": "output metric mode",
    "pack": "split root classes_from prefix max_samples max_size shuffle seed",
    "map": (
        f"{WHERE} batch_size num_workers use_gpu num_gpus_per_worker num_cpus_per_worker address "
        "wait_for_nodes overwrite allow_changed_function on_error max_skip_share stall_timeout_s "
        "seed"
    ),
    "index": f"{SHARDS} output address",
    "select": (
        f"{WHERE} output keys by split split_output split_by seed pack bucket length too_long "
        "join join_key join_fields missing only repeat batch_by batch_budget batch_shapes"
    ),
    "inspect": f"{MIX} {IMAGES} verify preview",
    "simulate": (
        f"{MIX} world_size loader_workers batch_size mode partial repeats epochs min_batches "
        "seed block_size json"
    ),
    "bench": f"{MIX} {IMAGES} transform raw batch_size block_size loader_workers seconds",
}
SWITCHES = (  # the flags that take no value, and have a --no- form
    "wait_for_nodes sync_bn find_unused_parameters shuffle drop_last resampled train verify "
    "partial json raw allow_changed_data pretrained compile channels_last trust overwrite "
    "allow_changed_function mix_one_per_step save_frozen activation_checkpointing"
)


def attributes(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_names():
    assert sorted(ray_wds.__all__ + ray_wds.vision.__all__ + ray_wds.media.__all__) == sorted(
        PUBLIC
    )


@pytest.mark.parametrize("name", PUBLIC)
def test_their_arguments(name):
    (thing,) = (
        getattr(m, name) for m in (ray_wds, ray_wds.vision, ray_wds.media) if name in m.__all__
    )
    assert thing.__doc__
    if PUBLIC[name] is not None:
        assert " ".join(inspect.signature(thing).parameters) == PUBLIC[name]


def test_their_attributes(images):
    loader = ray_wds.Loader(images["train_shards"])
    assert " ".join(sorted(attributes(loader))) == (
        "batch_info batch_sampler close collate_fn dataset "
        "drawn epoch global_batch_size is_stand_in leave_room_for load_state_dict "
        "peek prefetch_factor rank sampler samples_per_epoch set_epoch skipped_samples source "
        "state_dict world_size"
    )
    assert " ".join(loader.batch_info._fields) == (
        "samples skipped global_samples micro_batch_samples is_first is_last keys "
        "micro_batch_members"
    )
    between_layers = {"parts", "of_parts", "in_session_of", "shard_list"}
    of_source = {"select", "split", "pack_sequences", "bucket_by_length", "save", "with_options"}
    of_source |= {"join", "only", "repeat", "batch_by", "batch_by_length", "batch_by_shape"}
    assert " ".join(sorted(attributes(ray_wds.Stages))) == (
        "arrays_per_sample cache_key collate_batch decoded_cache finish_batch finish_sample "
        "options prepare_sample uses_global_rng with_options"
    )
    for transform in (ray_wds.vision.Images(), ray_wds.media.Audio(), ray_wds.media.Video()):
        assert attributes(transform) == attributes(ray_wds.Stages)
    assert attributes(loader.source) - between_layers == of_source
    of_mix = attributes(ray_wds.Mix({"one": loader.source})) - between_layers - of_source
    assert of_mix == {
        "sources",
        "weights",
        "with_weights",
        "unmixed",
        "one_per_step",
        "with_one_per_step",
    }
    keys = {key.name for key in dataclasses.fields(ray_wds.TrainConfig)}
    assert attributes(ray_wds.TrainConfig) - keys == {"from_dict", "to_dict"}


def test_the_commands():
    assert list(COMMANDS) == list(FLAGS)


@pytest.mark.parametrize("command", FLAGS)
def test_their_flags(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")  # A wider terminal gets two columns.
    with pytest.raises(SystemExit):
        main([command, "--help"])
    listed = re.findall(r"^. --([\w-]+)(, --no-)?", capsys.readouterr().out, re.MULTILINE)
    found = {name.replace("-", "_"): bool(negated) for name, negated in listed}
    switches = SWITCHES.split() + ["use_gpu"] * (command == "map")  # Elsewhere it may be None.
    assert found == {name: name in switches for name in FLAGS[command].split()}


def test_reading_shards_loads_neither_torch_nor_ray(images):
    python(
        "-c",
        "import sys, ray_wds\n"
        f"ray_wds.decode(ray_wds.DataSource({images['train_shards']!r})[0]), ray_wds.train_loop\n"
        "assert not {'torch', 'ray'} & set(sys.modules)",
    )


def test_pickles_name_only_public_modules(images):
    """So a module can move without a migration."""
    source = ray_wds.DataSource(images["train_shards"])
    view = source.select("cls < 9").select(keys=["1", "2", "3"]).select(lambda sample: True)
    packed = (view + source).split(0.5)[0].pack_sequences(10**6, "size(cls)")
    mix = ray_wds.Mix({"packed": packed, "buckets": source.bucket_by_length(99, len)})
    transform = (
        ray_wds.vision.ImageClassification("cifar"),
        ray_wds.media.Audio(),
        ray_wds.media.Video(),
    )
    loader = ray_wds.Loader(mix, 2, transform=ray_wds.decode)
    next(iter(loader))
    loader.close()
    data = pickle.dumps([loader, transform, ray_wds.TrainConfig(train_shards=source, lr=0.5)])
    texts = {value for _, value, _ in pickletools.genops(data) if isinstance(value, str)}
    modules = {text for text in texts if text.startswith("ray_wds")}
    assert modules == {"ray_wds", "ray_wds.media", "ray_wds.vision"}
    again, _, config = pickle.loads(data)
    assert again.state_dict() == loader.state_dict() and config.lr == 0.5
    assert list(again.source) == list(mix)
