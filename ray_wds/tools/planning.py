"""Plans a source as a loader would, for the tools that run without one."""

from ray_wds.data.loader.options import LoaderOptions
from ray_wds.data.plan.planner import Planner
from ray_wds.data.source.data_source import DataSource


def planner_for(source: DataSource, options: LoaderOptions, world_size: int) -> Planner:
    def count_items(window: list[int], _: list[int]) -> list[int]:
        return source.view.counts[window].tolist()

    return options.planner(source, options.order(source, world_size), count_items, world_size)


def item_name(source: DataSource) -> str:
    """Return the word for what a source's length and batch sizes count."""
    return "group" if source.view.is_grouped else "sample"
