"""A sweep as a picture: what each further load buys, and what it costs."""

from pathlib import Path

from matplotlib.figure import Figure

from octavo.bench.load import Json
from octavo_protocol import OctavoError

_PANELS = {"ttft_ms": "Time to first token, ms", "tbt_ms": "Time between tokens, ms"}


def check_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise OctavoError.invalid(
            f"cannot plot to {path}. Name a .png, .svg or .pdf in a folder that exists."
        )


def plot_sweep(report: Json, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(report["model"], parse_math=False)
    for axes, (key, label) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True):
        runs = [run for run in report["runs"] if run[key]]
        for percentile in ("p50", "p90", "p99"):
            points = [run["throughput_tps"] for run in runs], [run[key][percentile] for run in runs]
            axes.plot(*points, marker="o", label=percentile)
        for run in runs:
            load = f"{run['rate']:g}/s" if "rate" in run else f"{run['concurrency']} at once"
            axes.annotate(load, (run["throughput_tps"], run[key]["p99"]), (4, 4), textcoords="offset points")
        axes.margins(0.12)
        axes.set(xlabel="Output tokens a second", ylabel=label, ylim=(0, None))
        axes.legend()
    try:
        figure.savefig(path)
    except OSError as error:
        raise OctavoError.invalid(f"cannot write {path}: {error.strerror}.") from None
