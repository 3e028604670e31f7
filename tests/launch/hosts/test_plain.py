"""A script that torchrun starts may call the loop, and `predict`, again and again."""

import os
import time

import torch.distributed as dist

from ray_wds import predict, train_loop
from tests.support.processes import Ranks, free_port


def test_each_call_gets_a_process_group_of_its_own(images, tmp_path):
    port = free_port()
    launchers_store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)

    def script(rank):
        job = {"RANK": str(rank), "WORLD_SIZE": "2", "TORCHELASTIC_USE_AGENT_STORE": "True"}
        os.environ.update(job, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        for epochs in (1, 2):
            train_loop(
                images
                | {"storage_path": tmp_path, "name": "run", "epochs": epochs, "strategy": "fsdp"}
            )
            time.sleep(0.5 * (rank == 0))  # so that the other rank is first to look for addresses
        return predict(tmp_path / "run", images["val_shards"], None)["val_samples"]

    jobs = [Ranks(1, lambda rank=rank: script(rank)) for rank in range(2)]
    assert [job.results() for job in jobs] == [[23], [23]]
    assert launchers_store.num_keys() > 1
