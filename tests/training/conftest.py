import pytest


@pytest.fixture
def config(images, tmp_path):
    return images | {"storage_path": str(tmp_path), "name": "run"}
