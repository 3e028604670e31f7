"""Runs ray_wds and its peers in turn on the same work, and prints the table and draws the chart.

python -m benchmarks.loaders [--work NAME ...] [--only CONTENDER ...] [--rounds N] [--photos FOLDER]

The images are cut from scikit-image's photographs. 1,024 JPEGs of 100 KB on average have ImageNet's
spread of sizes, qualities and samplings, and 3% are progressive. Crop and flip takes all of them,
DINO a quarter, and the others half. There are 128 large ones, 1,024 with captions, and 4,096 of
32 x 32. All are in the page cache.

Batches are 64 normalised float32 images, or raw bytes. recipes.py has the recipes. All but
evaluation are shuffled, ours globally and the others by their default.

Each loader has its own process, on one core unless it has workers. They take turns for three
rounds, after an epoch to warm up, and the figure is the median. Ray Data runs afterwards, on both
cores. CPU time covers the process tree, and what it reads ahead.

The manual's figures are of these versions. webdataset 1.0.2 and Ray Data use torchvision on PIL.
Tuned webdataset, and LitData 0.2.78 in its own format, use torchvision's decoder and uint8
transforms. Albumentations 2.0.8 runs in webdataset on OpenCV, which does not antialias, with its
nearest transforms for RandAugment. DALI 2.4.0 runs on the CPU. TurboLoader 2.39 runs its fused crop
and flip.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tarfile
import time

from benchmarks import DATA
from benchmarks.contenders import WORKS
from benchmarks.datasets import OWN_PHOTOS, SIZES, folder_of, own_photos, shards
from benchmarks.recipes import RECIPES
from ray_wds.shards.offsets import scan_tar


def race(work: str, names: list[str], rounds: int) -> dict[str, dict | None]:
    """Alternate the contenders' rounds, so that a drift in the machine's speed meets them all."""
    lanes, results = {}, dict.fromkeys(names)
    with open(DATA / "lanes.log", "a") as log:
        for name in names:
            command = [sys.executable, "-m", "benchmarks.lane", work, name]
            lane = subprocess.Popen(command, stdin=-1, stdout=-1, stderr=log, text=True, bufsize=1)
            if ready := lane.stdout.readline():
                lanes[name], results[name] = lane, {"mb": json.loads(ready), "rounds": []}
    for _ in range(rounds):
        for name, lane in lanes.items():
            print(file=lane.stdin)
            results[name]["rounds"].append(json.loads(lane.stdout.readline()))
    for lane in lanes.values():
        lane.communicate()
    return results


def median_cpu(result: dict) -> float:
    return statistics.median(cpu for cpu, _ in result["rounds"])


def show(work: str, results: dict[str, dict | None]) -> None:
    for name, result in results.items():
        if result is None:
            print(f"| {work} | {name} | missing: see .bench/lanes.log | | | |")
            continue
        cpus, rates = zip(*result["rounds"], strict=True)
        cpu, digits = median_cpu(result), 1 if min(cpus) < 100 else 0
        spread = f"{cpu:.{digits}f} ({min(cpus):.{digits}f}-{max(cpus):.{digits}f})"
        ratio = cpu / median_cpu(results["ray_wds"])
        row = f"{spread} | {ratio:.2f} | {statistics.median(rates):,.0f} | {result['mb']:.0f}"
        print(f"| {work} | {name} | {row} |", flush=True)


def time_scanning(rounds: int) -> None:
    def ours(path):
        with open(path, "rb") as file:
            scan_tar(functools.partial(os.pread, file.fileno()), os.path.getsize(path), path, b"")

    def theirs(path):
        with tarfile.open(path) as archive:
            archive.getmembers()

    for data in ("raw_2k", "imagenet"):
        times = {ours: [], theirs: []}
        for _ in range(rounds):
            for scan, spent in times.items():
                start = time.process_time()
                list(map(scan, shards(data)))
                spent.append(1e6 * (time.process_time() - start) / SIZES[data])
        mine, other = map(statistics.median, times.values())
        print(f"Scanning {data}: {mine:.1f} µs a sample, tarfile {other:.1f}, {other / mine:.1f}x")


def draw(table: dict[str, dict], path) -> None:
    import matplotlib.pyplot as plt

    bars = {"ray_wds, later epochs": "#9ec5fe", "ray_wds": "#1f6feb", "other": "#b8bec6"}
    figure, plot = plt.subplots(figsize=(9, 4.6), layout="constrained")
    for row, work in enumerate(RECIPES):
        cpus = {name: median_cpu(result) for name, result in table[work].items() if result}
        other = min((name for name in cpus if not name.startswith("ray_wds")), key=cpus.get)
        for place, (name, colour) in enumerate(bars.items()):
            if (name := other if name == "other" else name) in cpus:
                times = cpus["webdataset"] / cpus[name]
                bar = plot.barh(row + (place - 1) * 0.28, times, 0.26, color=colour)
                plot.bar_label(bar, [f"{times:.1f}x {name}"], padding=3, fontsize=8)
    plot.set_yticks(range(len(RECIPES)), RECIPES)
    plot.set(xticks=[], xlim=(0, 1.2 * plot.get_xlim()[1]), ylim=(len(RECIPES) - 0.5, -0.5))
    plot.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Samples per CPU second, as a multiple of webdataset's on PIL")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--only", nargs="+", help="contenders to run besides ray_wds")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--photos", help="a folder of JPEGs, to stand for ImageNet's")
    options = parser.parse_args()
    if options.photos:
        os.environ[OWN_PHOTOS] = options.photos
        if not own_photos():
            parser.error(f"there is no JPEG in {options.photos}")
    for name in SIZES:
        print(
            f"{name}: {sum(map(os.path.getsize, shards(name))) / SIZES[name]:,.0f} bytes of tar "
            f"a sample"
        )
    print("| Work | Loader | CPU µs a sample: median (range) | Times ours | Samples/s | Peak MB |")
    print("|---|---|---:|---:|---:|---:|")
    # A run of some rows keeps the others for the chart.
    saved = folder_of("imagenet").with_suffix(".json")
    table = json.loads(saved.read_text()) if saved.exists() else {}
    for work in options.work:
        names = [n for n in WORKS[work][1] if n in ["ray_wds", *(options.only or [n])]]
        # Ray's processes are never idle, so Ray Data runs after the others have gone.
        table[work] = race(work, [n for n in names if n != "Ray Data"], options.rounds)
        table[work] |= race(work, [n for n in names if n == "Ray Data"], options.rounds)
        show(work, table[work])
    time_scanning(options.rounds)
    saved.write_text(json.dumps(table))
    if table.keys() >= RECIPES.keys():
        draw(table, saved.with_suffix(".png"))
        print(f"The chart is in {saved.with_suffix('.png')}")


if __name__ == "__main__":
    main()
