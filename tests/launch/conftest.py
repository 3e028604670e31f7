import os
from pathlib import Path

import pytest

from tests.support.processes import wait_until


@pytest.fixture
def sweep(cluster, tmp_path):
    """Run `tune.run`, and check that it leaves no reservation and no temporary folder."""
    import ray
    from ray import tune

    def scratch():
        return set(Path(os.environ["TMPDIR"]).glob("ray_wds-*"))

    def run(trainable, **options):
        before = scratch()
        usual = {"storage_path": str(tmp_path), "verbose": 0, "reuse_actors": True}
        analysis = tune.run(trainable, **usual | options)
        groups = ray.util.placement_group_table
        wait_until(lambda: {group["state"] for group in groups().values()} == {"REMOVED"})
        assert scratch() <= before
        return analysis

    return run


@pytest.fixture
def config(images, tmp_path):
    return images | {"storage_path": str(tmp_path), "name": "run"}
