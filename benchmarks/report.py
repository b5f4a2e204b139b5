"""Timings as a Markdown table and as a chart."""

import statistics
from statistics import median

OURS = ("hetu_bn", "onednn only", "floor")


def speedup(times):
    """Over the fastest peer: the median of the rounds' ratios, since the machine's speed drifts."""
    peers = [name for name in times if name not in OURS]
    if not peers:
        return None
    best = min(peers, key=lambda name: median(times[name]))
    return median(theirs / ours for theirs, ours in zip(times[best], times["hetu_bn"], strict=True))


def _cell(rounds):
    low, middle, high = statistics.quantiles(rounds, method="inclusive")
    value = f"{middle:.0f}" if middle >= 100 else f"{middle:#.3g}".rstrip(".")
    return f"{value} ±{(high - low) / 2 / middle:.0%}"


def table(results):
    names = list(dict.fromkeys(name for times in results.values() for name in times))
    lines = [f"| Work | {' | '.join(names)} | Speed-up |", "|---" * (len(names) + 2) + "|"]
    for work, times in results.items():
        cells = [_cell(times[name]) if name in times else "" for name in names]
        ratio = speedup(times)
        lines.append(f"| {work} | {' | '.join(cells)} | {f'{ratio:.2f}' if ratio else ''} |")
    if ratios := [ratio for ratio in map(speedup, results.values()) if ratio]:
        lines += ["", f"Geometric mean of the speed-ups: {statistics.geometric_mean(ratios):.2f}."]
    return lines


def chart(results, path):
    from matplotlib.figure import Figure

    ratios = {str(work): speedup(times) for work, times in results.items() if speedup(times)}
    figure = Figure(figsize=(7.5, 0.8 + 0.24 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colors = ["#2b6cb0" if ratio >= 1 else "#c05621" for ratio in ratios.values()]
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color=colors), fmt=" %.1f")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_ylim(len(ratios) - 0.4, -0.6)
    axes.set_xlabel("speed-up of hetu_bn over the fastest peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)
