"""Times hetu_bn beside its peers. docs/performance.md explains the method."""

import argparse
import os

from benchmarks import breakdown, footprint, planning, report, turns
from benchmarks.works import GROUPS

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
    parser.add_argument("--threads", type=int, default=os.cpu_count())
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
            if part.startswith(("training", "inference")):
                charted[part] = results
            lines = report.table(results)
        else:
            lines = TABLES[part](args.threads)
        print(f"\n## {part}\n", *lines, sep="\n", flush=True)
    if args.chart:
        report.chart(charted, args.chart)


if __name__ == "__main__":
    main()
