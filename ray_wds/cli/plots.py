"""Draws a run's curves, or a sweep's curves and its score against each searched setting.

It reads what was reported from the folder, also while that is still running.
"""

import contextlib
import io
import itertools
import json
import math
import re
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ray_wds.base.errors import ConfigError, printable, shortened, unknown
from ray_wds.base.values import format_count
from ray_wds.launch.sweep_files import Ranking
from ray_wds.launch.sweep_resume import LENGTHS, json_lines
from ray_wds.training.storage_path import StoragePath
from ray_wds.training.validation import mode_of

FILE_NAME = "plot.png"
_STYLE = {
    "text.parse_math": False,  # a $ in a name is a $
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eeeeee",
    "font.size": 9,
}
_PANEL_INCHES = 3.6, 2.8
_COLUMNS = 3
_MAX_PANELS = 12
_NAMED_TRIALS = 6
_LEGEND_LINES = 2
_UNNAMED_COLOUR = "#b8bec6"
_MAX_MARKERS = 40
_RATIO_FOR_LOG_SCALE = 30
_MAX_CATEGORIES = 4  # So few numbers that repeat are spaced evenly.
_SCORE = re.compile(r"(?:train|val_ema|val)_(?!samples$)(.+)")
_USUAL_METRICS = ("val_acc", "val_loss", "train_loss")
_NOT_SCORES = re.compile(r"step|epoch|pid|time.*|.*iteration.*")

Row = dict[str, float]
_METRICS_FILE, _TUNE_RESULTS, _TUNE_PARAMS = "metrics.jsonl", "result.json", "params.json"
_MAX_CHECKPOINTS_READ = 50


@dataclass(frozen=True)
class History:
    """One run or trial."""

    name: str
    rows: list[Row]  # each has a "step"
    settings: dict[str, Any]  # under dotted keys

    def values(self, metric: str) -> list[float]:
        return [row[metric] for row in self.rows if metric in row]


def _read_trials(folder: StoragePath) -> list[History]:
    """Return a sweep's trials, or nothing if the folder is not a sweep's."""
    if folder.is_file() or ((folder / _METRICS_FILE).is_file() and not folder.has_trials()):
        return []
    inside = [folder / name for name in sorted(folder.modification_times())]
    return [_read_trial(each) for each in inside if (each / _TUNE_PARAMS).is_file()]


def _read_run(folder: StoragePath) -> History:
    """Read its log, or without the `jsonl` tracker its checkpoints."""
    if not folder.exists() or folder.is_file():
        raise ConfigError(f"{folder} is not a folder. Name that of a run or a sweep.")
    if (folder / _METRICS_FILE).is_file():
        rows = [_numbers(row) for row in json_lines(folder / _METRICS_FILE)]
    elif (folder / _TUNE_RESULTS).is_file():
        rows = _read_trial(folder).rows
    else:
        found = list(folder.checkpoints())
        some = found[:: max(1, math.ceil(len(found) / _MAX_CHECKPOINTS_READ))][::-1]
        rows = [_numbers(each.read_checkpoint().content.get("metrics", {})) for each in some]
    rows = [row for row in rows if "step" in row]
    if not rows:
        raise ConfigError(
            f"{folder} holds no metrics. Name the folder of one run or sweep that has reported, "
            "such as runs/NAME."
        )
    return History(folder.name, rows, {})


def _searched_keys(trials: list[History]) -> list[str]:
    """Return the settings in which the trials differ. An object's address is no difference."""
    keys = dict.fromkeys(key for trial in trials for key in trial.settings)
    shown = {key: {repr(trial.settings.get(key)) for trial in trials} for key in keys}
    return [key for key in keys if len(shown[key]) > 1 and " at 0x" not in "".join(shown[key])]


def _read_trial(folder: StoragePath) -> History:
    """Read Tune's results, which repeat the latest scores in reports between two validations."""
    rows: list[Row] = []
    scored: dict[str, float] = {}
    iteration = None
    for result in json_lines(folder / _TUNE_RESULTS):
        row = _numbers(result)
        row.setdefault("step", row.get("training_iteration", len(rows)))
        scores = {name: value for name, value in row.items() if name.startswith("val_")}
        if (row.get("training_iteration"), scores) == (iteration, scored):
            row = {name: value for name, value in row.items() if name not in scores}
        iteration, scored = row.get("training_iteration"), scores
        while rows and rows[-1]["step"] > row["step"]:  # It went back to a checkpoint.
            rows.pop()
        rows.append(row)
    config = {}
    with contextlib.suppress(ValueError):  # Tune is just writing it.
        config = json.loads((folder / _TUNE_PARAMS).read())
    return History(folder.name.removeprefix("trial_"), rows, dict(_flat(config)))


def _numbers(row: Mapping[str, Any]) -> Row:
    return {k: v for k, v in row.items() if type(v) in (int, float) and math.isfinite(v)}


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def plot(
    folder: StoragePath, output: StoragePath, metric: str | None = None, mode: str | None = None
) -> None:
    """Write the PNG. A sweep's metric and mode are by default those that it was ranked by."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        png = io.BytesIO()
        figure_of(folder, metric, mode).savefig(png, format="png", dpi=120)
    output.write(png.getvalue())


def figure_of(folder: StoragePath, metric: str | None, mode: str | None) -> Figure:
    trials = _read_trials(folder)
    if not trials:
        if mode is not None:
            raise ConfigError(f"--mode ranks a sweep's trials, and {folder} is not a sweep.")
        return _run_figure(_read_run(folder), metric)
    ranked_by, its_mode, searched = Ranking.read(folder) or (None, None, list(LENGTHS))
    for trial, key in itertools.product(trials, LENGTHS.keys() - searched):
        trial.settings.pop(key, None)  # A trial that had stopped was not made longer.
    reported = _reported(trials)
    if not reported:
        raise ConfigError(f"No trial in {folder} has reported yet.")
    metric = _metric_to_draw(metric or ranked_by, reported)
    mode = mode or (its_mode if metric == ranked_by else None)
    mode = mode or mode_of(metric, {}, "Pass --mode min or max.")
    return _sweep_figure(folder.name, trials, metric, mode)


def _run_figure(run: History, metric: str | None) -> Figure:
    """Each panel has one kind of score, such as train_loss with val_loss."""
    reported = _reported([run])
    panels: dict[str, list[str]] = {}
    for name in reported:
        score = _SCORE.fullmatch(name)
        if score:
            panels.setdefault(score[1], []).append(name)
    panels |= {name: [name] for name in ("lr", "samples_per_s") if name in reported}
    if metric is not None or not panels:
        metric = _metric_to_draw(metric, reported)
        panels = {metric: [metric]}
    shown = list(panels.items())[:_MAX_PANELS]
    figure, axes = _grid(len(shown), 2 if len(shown) == 4 else min(len(shown), _COLUMNS))
    figure.suptitle(_label(run.name, 80))
    for panel, (title, names) in zip(axes, shown, strict=True):
        lines = [_curve(panel, run, name) for name in names]
        panel.set_title(_label(title))
        if names != [title]:
            panel.legend(lines, map(_label, names), frameon=False)
    return figure


def _sweep_figure(name: str, trials: list[History], metric: str, mode: str) -> Figure:
    def score_of(trial: History) -> float:
        return (min if mode == "min" else max)(trial.values(metric))

    failed = [trial for trial in trials if not trial.values(metric)]
    scored = [trial for trial in trials if trial.values(metric)]
    scored.sort(key=score_of, reverse=mode == "max")
    scores = list(map(score_of, scored))
    keys = _searched_keys(trials)[:_MAX_PANELS]
    colours = [
        f"C{rank}" if rank < _NAMED_TRIALS else _UNNAMED_COLOUR for rank in range(len(scored))
    ]

    figure, (curves, *panels) = _grid(len(keys), _COLUMNS, with_wide_top=True)
    unscored = f", {len(failed)} without a score (x)" if failed else ""
    best = f"best {_label(metric)} {scores[0]:.4g}"
    figure.suptitle(f"{_label(name, 60)}: {len(trials)} trials{unscored}, {best}")
    lines, labels = [], []
    for rank, trial in enumerate(scored):
        lines.append(_curve(curves, trial, metric, color=colours[rank], zorder=3 + 1 / (1 + rank)))
        settings = ", ".join(f"{_label(key)}={_value(trial.settings.get(key))}" for key in keys)
        _mark_growth(curves, trial, metric, colours[rank])
        wrapped = textwrap.wrap(settings, 60, max_lines=_LEGEND_LINES)
        labels.append("\n".join([f"{scores[rank]:.4g}  {_label(trial.name, 32)}", *wrapped]))
    named = lines[:_NAMED_TRIALS], labels[:_NAMED_TRIALS]
    curves.legend(*named, frameon=False, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    curves.set_ylabel(_label(metric))
    values = [value for trial in scored for value in trial.values(metric)]
    if mode == "min" and _spans_decades(values):  # or one diverged trial flattens the others
        for panel in (curves, *panels):
            panel.set_yscale("log")
            _plain_ticks(panel.yaxis)
    for panel, key in zip(panels, keys, strict=True):
        _scatter(panel, [trial.settings.get(key) for trial in scored + failed], scores, colours)
        panel.set(xlabel=_label(key), ylabel=f"best {_label(metric)}")
    return figure


def _grid(panels: int, columns: int, with_wide_top: bool = False) -> tuple[Figure, list[Axes]]:
    rows, top = math.ceil(panels / columns), 1.3 * with_wide_top
    width, height = _PANEL_INCHES
    figure = Figure(figsize=(max(columns, 2) * width, (top + rows) * height), layout="constrained")
    axes = []
    below: Any = figure
    if with_wide_top:
        above: Any = figure
        if panels:
            above, below = figure.subfigures(2, height_ratios=[top, rows])  # type: ignore[misc]
        axes.append(above.add_subplot())
    columns = min(columns, panels)
    return figure, axes + [below.add_subplot(rows, columns, 1 + i) for i in range(panels)]


def _curve(panel: Axes, history: History, metric: str, **style: Any) -> Any:
    steps = [row["step"] for row in history.rows if metric in row]
    marker = "o" if len(steps) <= _MAX_MARKERS else None
    panel.set_xlabel("step")
    panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    return panel.plot(steps, history.values(metric), marker=marker, markersize=3, **style)[0]


def _mark_growth(panel: Axes, trial: History, metric: str, colour: str) -> None:
    """Write its workers beside a trial's first score, and beside the first after each change."""
    rows = [row for row in trial.rows if metric in row and "workers" in row]
    for workers, (row, *_) in itertools.groupby(rows, lambda row: row["workers"]):
        place: dict[str, Any] = {"xytext": (2, 4), "textcoords": "offset points"}
        text = format_count(int(workers), "worker")
        panel.annotate(text, (row["step"], row[metric]), color=colour, fontsize=7, **place)


def _scatter(panel: Axes, settings: list[Any], scores: list[float], colours: list[str]) -> None:
    """The settings that follow those with a score are marked along the bottom."""
    places = settings
    distinct = list({repr(value): value for value in settings}.values())
    are_numbers = all(type(value) in (int, float) for value in settings)
    if not are_numbers or len(distinct) <= min(_MAX_CATEGORIES, len(settings) - 1):
        distinct.sort(key=None if are_numbers else str)
        places = [distinct.index(value) for value in settings]
        is_crowded = sum(len(_value(value)) for value in distinct) > 36
        slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if is_crowded else {}
        panel.set_xticks(range(len(distinct)), map(_value, distinct), **slant)
        panel.set_xlim(-0.5, len(distinct) - 0.5)
    elif _spans_decades(settings):
        panel.set_xscale("log")
        _plain_ticks(panel.xaxis)
    places, unscored = places[: len(scores)], places[len(scores) :]
    panel.scatter(places[::-1], scores[::-1], c=colours[::-1])  # the best lies on top
    if unscored:
        along_bottom = panel.get_xaxis_transform()
        panel.plot(unscored, [0] * len(unscored), "kx", transform=along_bottom, clip_on=False)


def _plain_ticks(axis: Any) -> None:
    """A log axis would write its numbers as formulas."""
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def _spans_decades(values: list[float]) -> bool:
    return min(values) > 0 and max(values) / min(values) >= _RATIO_FOR_LOG_SCALE


def _reported(histories: list[History]) -> list[str]:
    return list(dict.fromkeys(name for each in histories for row in each.rows for name in row))


def _metric_to_draw(asked: str | None, reported: list[str]) -> str:
    if asked and asked not in reported:
        raise unknown("metric", asked, reported)
    usual = [name for name in _USUAL_METRICS if name in reported]
    others = [name for name in reported if not _NOT_SCORES.fullmatch(name)]
    return asked or [*usual, *others, "step"][0]


def _value(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else _label(str(value), 24)


def _label(text: str, longest: int = 40) -> str:
    return shortened(printable(text), longest)
