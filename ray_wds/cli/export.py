"""`ray-wds export`."""

from dataclasses import dataclass

from ray_wds.cli import settings
from ray_wds.cli.flags import find_modules_here, parse_with_keys
from ray_wds.cli.output import say
from ray_wds.training.config_keys import EXPORT_KEYS

POSITIONALS = {
    "checkpoint": (str, "A checkpoint, or a run's folder for its best or latest."),
    "folder": (str, "A new folder or URL for the model."),
}
_HOW_TO_LOAD = {
    "transformers": "from_pretrained('{}')",
    "timm": "timm.create_model('local-dir:{}', pretrained=True)",
    "peft": "peft.PeftModel.from_pretrained(base_model, '{}')",
    "safetensors": "model.load_state_dict(safetensors.torch.load_file('{}/model.safetensors'))",
}


@dataclass(frozen=True)
class Options:
    """Write a trained model as a folder for transformers, timm, peft or plain safetensors."""

    ema: bool | None = None
    """Take the averaged weights, or not with --no-ema; by default, if best_metric was theirs."""
    trust: bool = False
    """Let the checkpoint name any code, and not only the built-ins and your own."""


def main(arguments: list[str]) -> None:
    hints = dict.fromkeys(EXPORT_KEYS, "(default: the checkpoint's)")
    typed = parse_with_keys(Options, "export", arguments, EXPORT_KEYS, POSITIONALS, hints)
    file = settings.without_searched(settings.file_settings(typed))
    options = settings.own_options(Options, typed, file)
    find_modules_here()
    from ray_wds.training.exporting import export

    changes = settings.config_values(typed, file, EXPORT_KEYS)
    library = export(**typed.positionals, **vars(options), **changes)
    say(f"Load it with {_HOW_TO_LOAD[library].format(typed.positionals['folder'])}")
