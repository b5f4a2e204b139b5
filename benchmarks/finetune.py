"""Times a training step of the published microsoft/resnet-50: `from_torch` beside PyTorch itself.

python -m benchmarks.finetune [--batch 16] [--size 224] [--compile]
"""

import argparse
import os
import statistics

from benchmarks import turns

VARIANTS = {
    "hetu_bn": "ours",
    "PyTorch": "eager",
    "PyTorch last": "last",
    "torch.compile": "compile",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--size", type=int, default=224, help="the side of an image")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--compile", action="store_true", help="also torch.compile: minutes more")
    args = parser.parse_args()
    turns.set_up(args.threads)
    turns.CONTESTANTS.update({name: ("finetune", variant) for name, variant in VARIANTS.items()})
    field = turns.Field(list(VARIANTS)[: 3 + args.compile], args.threads)
    try:
        times = field.race((args.batch, args.size), args.rounds)
    finally:
        field.close()
    medians = {name: statistics.median(rounds) for name, rounds in times.items()}
    print("| Contestant | ms a step | Against hetu_bn |\n|---|---|---|")
    for name, median in medians.items():
        print(f"| {name} | {median:.0f} | {median / medians['hetu_bn']:.2f}x |")


if __name__ == "__main__":
    main()
