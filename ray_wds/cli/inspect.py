"""`ray-wds inspect`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ray_wds.base.sizes import format_size
from ray_wds.cli.flags import parse
from ray_wds.cli.output import say, table
from ray_wds.cli.shard_options import ImageOptions

if TYPE_CHECKING:
    from ray_wds.tools.inspection import Survey

_MOST_ROWS = 20


@dataclass(frozen=True, kw_only=True)
class Options(ImageOptions):
    """Show what shards hold: counts, sizes, fields and labels."""

    verify: bool = False
    """Decode everything, list what is bad, and exit with 1 if anything is."""
    preview: str | None = None
    """Draw a sheet of samples, as the model will see them, to this image file."""


def main(arguments: list[str]) -> int:
    options = parse(Options, "inspect", arguments)
    from ray_wds.tools.inspection import survey
    from ray_wds.tools.preview import draw_preview

    source = options.source()
    found = survey(source, options.label_field, options.verify)
    if found.counts:
        _show(found)
    incomplete = found.incomplete()
    for line in incomplete:
        say(f"incomplete: {line}")
    for line in found.bad:
        say(f"bad: {line}")
    failed = bool(found.bad or (options.verify and incomplete))
    if failed or incomplete:
        say("Mend or remove them. Training with --on-error skip passes over bad samples.")
    elif options.verify:
        say("Every sample decodes.")
    if options.preview:
        drawn = draw_preview(source, options.images(), options.preview)
        say(f"Drew {drawn} samples to {options.preview}")
    return int(failed)


def _show(found: "Survey") -> None:
    counts, sizes, labels = found.counts, found.sizes, found.labels
    say(f"{found.samples:,} samples in {len(counts):,} shards, {format_size(sum(sizes))}")
    say(
        f"A shard has {min(counts):,} to {max(counts):,} samples, "
        f"in {format_size(min(sizes))} to {format_size(max(sizes))}"
    )
    say()
    table(
        ["field", "samples", "missing", "mean size"],
        [
            (name, count, found.samples - count, format_size(found.field_bytes[name] / count))
            for name, count in found.field_counts.most_common(_MOST_ROWS)
        ],
    )
    if not labels:
        return
    say()
    say(
        f"{len(labels):,} labels, from {min(labels)} to {max(labels)}, "
        f"with {min(labels.values()):,} to {max(labels.values()):,} samples each"
    )
    if len(labels) <= _MOST_ROWS:
        rows = [(label, n, f"{n / labels.total():.1%}") for label, n in sorted(labels.items())]
        table(["label", "samples", "share"], rows)
    if found.is_sorted_by_label:
        say(
            "warning: the shards are sorted by label. Local tars are shuffled whole, but fetched "
            "ones mix only a few shards at a time: raise shuffle_window, or pack them shuffled."
        )
