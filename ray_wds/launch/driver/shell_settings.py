"""Decides which of the command's environment variables go to a cluster's workers.

A cluster's workers inherit nothing from the command's shell. Ray can set variables for them, but it
shows their values in its logs and its dashboard, so secrets must not go that way.
"""

import logging
import os
import re

from ray_wds.base.errors import listed
from ray_wds.data.storage.locations import redact

log = logging.getLogger(__name__)

_NEEDED = re.compile(r"(RAY_WDS|WDS|AWS|GOOGLE|RCLONE|MLFLOW|WANDB|NEPTUNE|HF|NCCL)_.*")
_SECRET = re.compile(r"^(WDS|RCLONE)_|KEY|SECRET|TOKEN|PASS|CREDENTIAL|AUTH|HEADERS")
_OF_THIS_MACHINE = re.compile(
    r"PROFILE|CERT|BUNDLE|IFNAME|_(FILE|PATH|DIR|DIRECTORY|HOME)$|HF_.*CACHE"
)
_MOST_NAMED = 20


def settings_for_workers() -> dict[str, str]:
    """Return the variables to send, and say which are sent and which are not."""
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:  # A job's workers get what its command got.
        return {}
    needed = {name: value for name, value in sorted(os.environ.items()) if _NEEDED.fullmatch(name)}
    sent = {name: value for name, value in needed.items() if _may_travel(name, value)}
    if sent:
        log.info("The workers get this shell's %s.", listed(sent, _MOST_NAMED))
    if len(sent) < len(needed):
        log.warning(
            "The workers will not get this shell's %s, which may hold a secret or name something "
            "on this machine. If they need that, set it on the nodes before `ray start`.",
            listed(sorted(needed.keys() - sent.keys()), _MOST_NAMED),
        )
    return sent


def _may_travel(name: str, value: str) -> bool:
    has_secret = _SECRET.search(name) or redact(value) != value
    return not (has_secret or _OF_THIS_MACHINE.search(name) or "$" in value)  # Ray would expand it
