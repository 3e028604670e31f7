"""FSDP with tensor parallelism. The loader is given the data-parallel rank, and not the global one.

torchrun --nproc-per-node 4 examples/fsdp_tensor_parallel.py data/train
"""

import sys

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ray_wds import Loader
from ray_wds.vision import ImageClassification


def new_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 64), nn.ReLU(), nn.Linear(64, 10))


def main(shards: str, tensor_parallel: int = 2) -> nn.Module:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shape = torch.distributed.get_world_size() // tensor_parallel, tensor_parallel
    mesh = init_device_mesh(device, shape, mesh_dim_names=("dp", "tp"))
    model = parallelize_module(
        new_model(), mesh["tp"], {"1": ColwiseParallel(), "3": RowwiseParallel()}
    )
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    # The ranks that hold the parts of one layer get the same batches, and the same augmentation.
    loader = Loader(
        shards,
        global_batch_size=32,
        shuffle=True,
        transform=ImageClassification("cifar", train=True),
        rank=mesh["dp"].get_local_rank(),
        world_size=mesh["dp"].size(),
        device=device,
    )
    for images, labels in loader:
        loss = nn.functional.cross_entropy(model(images), labels, reduction="sum")
        (loss * loader.world_size / loader.batch_info.global_samples).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


if __name__ == "__main__":
    torch.distributed.init_process_group()
    main(sys.argv[1])
    torch.distributed.destroy_process_group()
