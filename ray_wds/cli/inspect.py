"""`ray-wds inspect`: what shards hold in fields, sizes, hours and labels, and what is bad."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ray_wds.base.errors import ConfigError, SampleError, ShardError, listed, shortened
from ray_wds.base.values import as_path, format_count, format_size
from ray_wds.cli.flags import parse
from ray_wds.cli.output import say, table
from ray_wds.cli.shard_options import PresetOptions
from ray_wds.cli.view_counts import count_view
from ray_wds.shards.field_values import extension_of, locate
from ray_wds.shards.media import AUDIO, VIDEO, Facts, facts_of, fields_among
from ray_wds.shards.pillow import IMAGE_FORMATS
from ray_wds.shards.shard import OpenTar, Sample, describe
from ray_wds.source.data_source import DataSource
from ray_wds.source.joins import is_reserved
from ray_wds.source.listing import Listing
from ray_wds.source.mix import Mix
from ray_wds.source.scan import summarize
from ray_wds.source.ways import Readers
from ray_wds.source.work import for_each_shard
from ray_wds.storage.storage import Storage

_MOST_ROWS = 20
_EXAMPLES = 20  # samples named per set of fields
_MEDIA = IMAGE_FORMATS, (*AUDIO, "wma"), (*VIDEO, "avi", "mpeg", "mpg", "ogv", "wmv")
_RARE = 0.1  # of the samples
_MOST_VIEWS = 4  # so many files of a kind, as left.png and right.png, are no sign in themselves


@dataclass(frozen=True, kw_only=True)
class Options(PresetOptions):
    """Show what shards hold: counts, sizes, fields, hours and labels."""

    verify: bool = False
    """Decode everything, and exit with 1 if anything is bad."""
    preview: str | None = None
    """An image file in which to draw samples as the model sees them."""


@dataclass
class Survey:
    """What was found in one shard, or in several together."""

    counts: list[int] = field(default_factory=list)  # of each readable shard
    sizes: list[int] = field(default_factory=list)  # of the tar, or of the members selected
    field_counts: Counter[str] = field(default_factory=Counter)
    field_bytes: Counter[str] = field(default_factory=Counter)
    examples: dict[frozenset[str], list[str]] = field(default_factory=dict)
    labels: Counter[int] = field(default_factory=Counter)
    why_unlabelled: str = ""  # the first sample's that has no label
    same_as_previous: int = 0  # samples with the label of the one before
    bad_shards: list[str] = field(default_factory=list)
    bad_samples: list[str] = field(default_factory=list)
    undecoded: Counter[str] = field(default_factory=Counter)  # fields that `verify` cannot judge
    seconds: Counter[tuple[str, float]] = field(default_factory=Counter)  # by field and length
    formats: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # with size and rate
    why_unread: str = ""  # sounds or videos were not

    @property
    def samples(self) -> int:
        return sum(self.counts)

    @property
    def is_sorted_by_label(self) -> bool:
        """Whether neighbours share a label far more often than chance would have it."""
        total = self.labels.total()
        if len(self.labels) < 2:
            return False
        chance = sum((count / total) ** 2 for count in self.labels.values())
        return self.same_as_previous / total > (1 + chance) / 2

    def merged_by_dots(self) -> str | None:
        """Describe the largest sample that dots in its files' names seem to have made of many."""
        samples = self.samples
        for fields in sorted(self.examples, key=len, reverse=True):
            merged = _merged_fields(fields, self.field_counts, samples)
            if merged:
                return f"{self.examples[fields][0]} has {len(merged):,} files of one kind"
        return None

    def incomplete(self) -> list[str]:
        """Name samples that lack a field which most have, in any format of its medium."""
        common = {name for name, count in self.field_counts.items() if 2 * count > self.samples}
        lines = []
        for fields, names in self.examples.items():
            missing = common - fields
            for formats in filter(fields.intersection, _MEDIA):
                missing = missing.difference(formats)
            if missing:
                lines += [f"{name} has no {listed(sorted(missing))}." for name in names]
        return lines

    def add(self, other: "Survey") -> None:
        for name in ("counts", "sizes", "bad_shards", "bad_samples"):
            getattr(self, name).extend(getattr(other, name))
        for name in ("field_counts", "field_bytes", "labels", "undecoded", "seconds", "formats"):
            getattr(self, name).update(getattr(other, name))
        for fields, names in other.examples.items():
            self.examples[fields] = [*self.examples.get(fields, ()), *names][:_EXAMPLES]
        self.same_as_previous += other.same_as_previous
        self.why_unlabelled = self.why_unlabelled or other.why_unlabelled
        self.why_unread = self.why_unread or other.why_unread

    def add_media(self, name: str, facts: Facts) -> None:
        self.seconds[name, round(facts["duration"], 1)] += facts["duration"]  # type: ignore[assignment]
        if "fps" in facts:
            self.formats[name, "{width} x {height}".format(**facts), f"{facts['fps']:g} fps"] += 1
        else:
            channels = format_count(int(facts["channels"]), "channel")
            self.formats[name, channels, f"{facts['sample_rate']:,} Hz"] += 1


def main(arguments: list[str]) -> int:
    options = parse(Options, "inspect", arguments)
    from ray_wds.cli.preview import draw_preview

    source = options.source()
    failed = _inspect_mix(source, options) if isinstance(source, Mix) else _inspect(source, options)
    if options.preview is not None:
        path = as_path("--preview", options.preview)
        say(f"Drew {draw_preview(source, options.made_transform(), path)} samples to {path}")
    return int(failed)


def _inspect_mix(mix: Mix, options: Options) -> bool:
    """Describe each source by itself, since they need not have the same fields."""
    unit, failed = mix.shard_list.item_name, False
    for name, source in mix.sources.items():
        say(f"Source {name}")
        failed |= _inspect(source, options)
        say()
    if not failed:  # A bad shard has no count.
        weights = mix.weights
        rows = [(name, len(each), f"{weights[name]:.1%}") for name, each in mix.sources.items()]
        table(["source", f"{unit}s", "share of a batch"], rows)
    return failed


def _inspect(source: DataSource, options: Options) -> bool:
    """Describe a source, and return whether it has failed."""
    found = _survey(source, options)
    if not source.shard_list.is_whole:
        say(f"Selected: {count_view(source)}")
    if found.counts:
        _show(found)
    incomplete = found.incomplete()
    shown = incomplete if options.verify else incomplete[:_MOST_ROWS]
    for line in shown:
        say(f"incomplete: {line}")
    if len(shown) < len(incomplete):
        say("There are more incomplete samples, which --verify lists.")
    for line in found.bad_shards + found.bad_samples:
        say(f"bad: {line}")
    merged = found.merged_by_dots()
    if merged:
        say(
            f"warning: dots in file names may have made one sample of many: {merged}. A key ends "
            "at the first dot of a name. If these are separate samples, rename the files to have "
            "no dot before the extension, and pack them again."
        )
    failed = bool(found.bad_shards or found.bad_samples or (options.verify and incomplete))
    if found.why_unlabelled and options.label_field != Options.label_field:  # so it was asked for
        failed |= options.verify
        say(
            f"warning: {found.samples - found.labels.total():,} of {found.samples:,} samples have "
            f"no label under {options.label_field}. The first: {found.why_unlabelled}"
        )
    if found.bad_samples or (incomplete and not merged):
        say("Mend or remove these samples. Training with --on-error skip passes over bad ones.")
    elif options.verify and not failed:
        is_complete = not (found.undecoded or found.why_unread)
        say("Every sample decodes." if is_complete else "No fault was found.")
    if found.why_unread:
        say(f"Some files were not looked into. {found.why_unread}")
    if found.undecoded:
        say(f"Not checked, since decode leaves them as bytes: {listed(found.undecoded, 20)}.")
    return failed


def _show(found: Survey) -> None:
    counts, sizes, labels = found.counts, found.sizes, found.labels
    say(f"{found.samples:,} samples in {len(counts):,} shards, {format_size(sum(sizes))}")
    say(
        f"A shard has {min(counts):,} to {max(counts):,} samples, "
        f"in {format_size(min(sizes))} to {format_size(max(sizes))}"
    )
    say()
    fields = [
        (shortened(name, 60), n, found.samples - n, format_size(found.field_bytes[name] / n))
        for name, n in found.field_counts.most_common(_MOST_ROWS)
    ]
    table(["field", "samples", "missing", "mean size"], fields)
    if len(found.field_counts) > _MOST_ROWS:
        say(f"and {len(found.field_counts) - _MOST_ROWS:,} more fields")
    for name in list(dict.fromkeys(name for name, _ in found.seconds))[:_MOST_ROWS]:
        _show_media(name, found)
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


def _show_media(name: str, found: Survey) -> None:
    seconds = {length: total for (its, length), total in found.seconds.items() if its == name}
    say()
    say(
        f"{name}: {sum(seconds.values()) / 3600:,.3f} hours, "
        f"in files of {min(seconds):,} to {max(seconds):,} s"
    )
    rows = [(*kind, count) for (its, *kind), count in found.formats.most_common() if its == name]
    table(["size", "rate", "files"], rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        say(f"and {len(rows) - _MOST_ROWS:,} rarer kinds")


def _survey(source: DataSource, options: Options) -> Survey:
    """Go through the source's samples, past any bad shard.

    With `--verify` it decodes all that it can, and otherwise reads only labels, sounds and videos.
    A shard that a view takes nothing from is not opened.
    """
    shards, whole = source.shard_list, Survey()
    shards.check_present()
    readers = Readers(shards, in_blocks=False, is_drawn=True)  # which takes whole shards
    used = range(len(shards.urls)) if shards.is_whole else shards.counts.nonzero()[0].tolist()

    def survey_one(storage: Storage, index: int) -> Survey:
        shard, selected = used[index], None
        try:
            if shards.is_whole:
                summarize(storage, shards.urls[shard])  # so that counting need not read it
            else:
                selected = sorted(set(shards.items(shard).samples.tolist()))
            if shards.locate(shard)[0].sides:
                with readers.get(shard) as joined:
                    return _survey_joined(joined, selected, options)
            with shards.tar_reader(shard, storage) as reader:
                return _survey_shard(reader.open(), selected, options)
        except ShardError as error:
            return Survey(bad_shards=[str(error)])

    urls = [shards.urls[shard] for shard in used]
    for part in for_each_shard("Inspecting", urls, shards.storage, survey_one):
        whole.add(part)
    if shards.is_whole and len(whole.counts) == len(urls):
        found = iter(whole.counts)
        for each in shards.listings:
            whole.bad_shards += _wrong_counts(each, [next(found) for _ in each.urls])
    return whole


def _wrong_counts(listing: Listing, found: list[int]) -> list[str]:
    try:
        pairs = enumerate(zip(found, listing.counts.tolist(), strict=True))
    except ShardError as error:
        return [str(error)]
    return [str(listing.wrong_count(i, real)) for i, (real, said) in pairs if real != said]


def _survey_shard(shard: OpenTar, selected: Sequence[int] | None, options: Options) -> Survey:
    def read(number: int) -> tuple[dict[str, int], Sample]:
        _, fields, extents = shard.offsets.look_up(number)
        holder, _ = locate(options.label_field.split("."), fields)
        wanted = fields if options.verify else [holder or "", *fields_among(fields)]
        return dict(zip(fields, extents[1::2], strict=True)), shard.read(number, wanted)

    numbers = range(shard.summary.samples) if selected is None else selected
    part = _survey_samples(map(read, numbers), options)
    part.sizes = [shard.summary.tar_bytes] if selected is None else part.sizes
    return part


def _survey_joined(reader: Any, selected: Sequence[int] | None, options: Options) -> Survey:
    """This matches every key. A table's number or list has no size."""
    numbers = range(len(reader.offsets())) if selected is None else selected
    sizes = [
        {name: size or 0 for name, size in each.items() if not is_reserved(name)}
        for each in reader.sizes(numbers)
    ]
    holders = {locate(options.label_field.split("."), each)[0] for each in sizes}
    media = fields_among(set[str]().union(*sizes))
    samples = reader.load(numbers, None if options.verify else [*filter(None, holders), *media])
    return _survey_samples(zip(sizes, samples, strict=True), options)


def _survey_samples(samples: Iterable[tuple[dict[str, int], Sample]], options: Options) -> Survey:
    """Each sample comes with the sizes of all its fields."""
    from ray_wds.loader.decoding import bad_field, decode_field, rgb_opener
    from ray_wds.loader.fields import read_label

    label_field, verify = options.label_field, options.verify
    open_image = rgb_opener(options.white if verify else None)
    preset = options.made_transform() if verify and options.is_for_media else None
    part = Survey([0])
    previous = None
    for fields, sample in samples:
        part.counts[0] += 1
        part.field_counts.update(fields.keys())
        part.field_bytes.update(fields)
        examples = part.examples.setdefault(frozenset(fields), [])
        if len(examples) < _EXAMPLES:
            examples.append(describe(dict.fromkeys(fields) | sample))
        media, faults = fields_among(fields), len(part.bad_samples)
        for name in fields if verify else media:
            try:
                value = decode_field(sample, name, False, open_image)
                if isinstance(value, bytes) and name in media:
                    part.add_media(name, facts_of(name, value, verify))
                elif isinstance(value, bytes):
                    part.undecoded[name] += 1
            except ConfigError as error:  # an extra is missing
                part.why_unread = str(error)
            except ValueError as error:
                is_named = isinstance(error, SampleError)
                part.bad_samples.append(str(error if is_named else bad_field(sample, name, error)))
        try:
            if preset and len(part.bad_samples) == faults:  # Its file may be of the other kind.
                preset(sample)
        except SampleError as error:
            part.bad_samples.append(str(error))
        try:  # Saying why a sample has no label costs more than all the rest, so only one does.
            is_told = bool(part.why_unlabelled)
            label = read_label(dict.fromkeys(fields) | sample, label_field, may_lack=is_told)
        except SampleError as error:
            label, part.why_unlabelled = None, part.why_unlabelled or str(error)
        if label is not None:
            part.labels[label] += 1
            part.same_as_previous += label == previous
            previous = label
    part.sizes.append(part.field_bytes.total())
    return part


def _merged_fields(fields: Collection[str], field_counts: Counter[str], samples: int) -> list[str]:
    """Return the fields of one kind that seem to be samples of their own, or none.

    Dots in file names make one sample of many, as with cat.1.jpg and cat.2.jpg.
    Views or frames of one sample have the same few names throughout a data set, and one label.
    """
    by_extension: defaultdict[str, list[str]] = defaultdict(list)
    for name in sorted(fields):
        by_extension[extension_of(name)[0]].append(name)
    alike = max(by_extension.values(), key=len)
    if len(alike) < 2:
        return []
    labelled = {name.removesuffix(".cls") for name in by_extension.pop("cls", [])}
    stems = {name.rpartition(".")[0] for others in by_extension.values() for name in others}
    has_several_labels = len(labelled & stems) > 1
    rare = [name for name in alike if field_counts[name] <= max(1, _RARE * samples)]
    has_own_names = samples > 1 and len(rare) > 1
    outnumbers_samples = len(alike) > max(samples, _MOST_VIEWS)
    is_numbered = samples == 1 and all(any(map(str.isdigit, name)) for name in alike)
    return alike if has_several_labels or has_own_names or outnumbers_samples or is_numbered else []
