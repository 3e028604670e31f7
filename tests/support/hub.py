"""Downloads published weights for the tests, once, into a folder that git ignores."""

import urllib.request

import pytest

from tests.support.isolation import ROOT

CACHE = ROOT / ".tools/huggingface"


def use_downloaded(repository, file, monkeypatch):
    """Have Hugging Face's client find a file without the network, or skip the test."""
    import huggingface_hub as hub

    if not hub.try_to_load_from_cache(repository, file, CACHE):
        request = urllib.request.Request(hub.hf_hub_url(repository, file), method="HEAD")
        try:  # The client itself would retry for long.
            urllib.request.urlopen(request, timeout=10).close()
        except OSError as error:
            pytest.skip(f"{repository} cannot be downloaded: {error}")
        hub.hf_hub_download(repository, file, cache_dir=CACHE)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(CACHE))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    return hub.try_to_load_from_cache(repository, file, CACHE)
