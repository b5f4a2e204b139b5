"""Timings as a Markdown table and as a chart."""

import statistics
from statistics import median

OURS = ("hetu_bn", "onednn only", "floor")


def speedup(times):
    """The fastest peer's median time over ours."""
    peers = [median(rounds) for name, rounds in times.items() if name not in OURS]
    return min(peers) / median(times["hetu_bn"]) if peers else None


def summary(ratios, worst=min):
    mean = statistics.geometric_mean(ratios)
    return ["", f"Geometric mean {mean:.2f}; the worst is {worst(ratios):.2f}."]


def _cell(rounds):
    low, middle, high = statistics.quantiles(rounds, method="inclusive")
    value = f"{middle:.0f}" if middle >= 100 else f"{middle:#.3g}".rstrip(".")
    return f"{value} ±{(high - low) / 2 / middle:.0%}"


def table(results, share=None):
    """`share(work, seconds)` gives our part of the machine's peak."""
    names = list(dict.fromkeys(name for times in results.values() for name in times))
    lines = [f"| Work | {' | '.join(names)} | Speed-up |", "|---" * (len(names) + 2) + "|"]
    for work, times in results.items():
        cells = [_cell(times[name]) if name in times else "" for name in names]
        ratio = speedup(times)
        lines.append(f"| {work} | {' | '.join(cells)} | {f'{ratio:.2f}' if ratio else ''} |")
    if share:
        shares = (share(work, median(times["hetu_bn"]) / 1e3) for work, times in results.items())
        cells = [" Of peak |", "---|", *(f" {each:.0%} |" for each in shares)]
        lines = list(map(str.__add__, lines, cells))
    ratios = [ratio for ratio in map(speedup, results.values()) if ratio]
    return lines + (summary(ratios) if ratios else [])


def chart(groups, path):
    """A panel for each group of results, which all have the same networks."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1.6 + 3 * len(groups), 5), layout="constrained")
    panels = figure.subplots(1, len(groups), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (title, results) in zip(panels, groups.items(), strict=True):
        ratios = {work.name: speedup(times) for work, times in results.items()}
        colors = ["#2b6cb0" if ratio >= 1 else "#c05621" for ratio in ratios.values()]
        axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color=colors), fmt=" %.2f")
        axes.axvline(1, color="black", linewidth=1)
        axes.set(title=title.replace("-", ", batch "), ylim=(len(ratios) - 0.4, -0.6))
        axes.margins(x=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("speed-up of hetu_bn over the fastest peer", fontsize="medium")
    figure.savefig(path, dpi=90)
