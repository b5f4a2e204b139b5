"""A plan as text."""

from collections.abc import Sequence

from hetu_bn.ir import Step


def aligned_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def plan_table(steps: Sequence[Step]) -> str:
    rows = [
        [
            step.op.name,
            step.op_type,
            str(step.results[0].shape) if step.results else "",
            step.backend,
            step.implementation,
            step.fallback_reason or "",
        ]
        for step in steps
    ]
    return aligned_table(["name", "op", "shape", "back end", "implementation", "fallback"], rows)
