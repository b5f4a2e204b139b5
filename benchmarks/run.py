"""Times hetu_bn beside its peers. docs/performance.md explains the method."""

import argparse
import functools

from benchmarks import breakdown, footprint, peak, planning, report, turns
from benchmarks.works import GROUPS
from cpu_links import cores

TABLES = {
    "breakdown": breakdown.table,
    "startup": footprint.startup,
    "planning": planning.table,
    "memory": footprint.memory,
}
PARTS = [*GROUPS, *TABLES]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--without", nargs="+", choices=list(turns.CONTESTANTS)[1:], default=[])
    parser.add_argument("--rounds", type=int, choices=range(2, 100), default=7, metavar="N")
    parser.add_argument("--seconds", type=float, default=30, help="the least for each row")
    parser.add_argument("--threads", type=int, default=cores.physical())
    parser.add_argument("--chart", help="where to write a PNG or SVG")
    args = parser.parse_args()
    turns.set_up(args.threads)
    charted, effort = {}, (args.rounds, args.seconds)
    for part in args.only:
        if part in GROUPS:
            names = [name for name in turns.CONTESTANTS if name not in args.without]
            field = turns.Field(names, args.threads)
            try:
                results = {work: field.race(work, *effort) for work in GROUPS[part]}
            finally:
                field.close()
            if part in ("training", "inference-2"):
                charted[part] = results
            share = functools.partial(peak.share, threads=args.threads)
            lines = report.table(results, share if GROUPS[part][0].name else None)
        else:
            lines = TABLES[part](args.threads)
        print(f"\n## {part}\n", *lines, sep="\n", flush=True)
    print(f"\nThe peak is {peak.per_second(args.threads) / 1e9:.0f} GFLOP/s.")
    if args.chart:
        report.chart(charted, args.chart)


if __name__ == "__main__":
    main()
