"""`ray-wds export`."""

from ray_wds.cli.output import say
from ray_wds.cli.settings import ExportOptions, given_values, parse_with_file, without_searched
from ray_wds.training.config_keys import EXPORT_KEYS

POSITIONALS = {
    "checkpoint": (str, "A checkpoint or a run's folder."),
    "folder": (str, "A new folder or URL."),
}
_DEFAULT_HINTS = dict.fromkeys(EXPORT_KEYS, "(default: the checkpoint's)")
_HOW_TO_LOAD = {
    "transformers": "from_pretrained('{}')",
    "timm": "timm.create_model('local-dir:{}', pretrained=True)",
    "peft": "peft.PeftModel.from_pretrained(base_model, '{}')",
    "safetensors": "model.load_state_dict(safetensors.torch.load_file('{}/model.safetensors'))",
}


def main(arguments: list[str]) -> None:
    options, flags, file = parse_with_file(
        ExportOptions, "export", arguments, EXPORT_KEYS, POSITIONALS, _DEFAULT_HINTS
    )
    from ray_wds.training.exporting import export

    changes = given_values(flags, without_searched(file), EXPORT_KEYS)
    library = export(flags["checkpoint"], flags["folder"], **vars(options), **changes)
    say(f"Load it with {_HOW_TO_LOAD[library].format(flags['folder'])}")
