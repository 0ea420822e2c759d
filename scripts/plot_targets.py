"""Draw the ratios in the benchmark's output against their targets. Usage: plot_targets.py < LOG > docs/targets.svg"""

import math
import re
import sys
from fractions import Fraction
from html import escape
from typing import NamedTuple

RATIO = re.compile(r"(met|MISS) +(.+?): ([\d.]+)(?:×| round trips).*\(target: ([≤≥]) ([\d./]+)")
ROW, TARGET_X, PIXELS_PER_DOUBLING, WIDTH = 22, 500, 130, 800


class Result(NamedTuple):
    name: str
    label: str
    is_met: bool
    # Above 1 is better than the target, whichever way that points.
    margin: float


def read(line: str) -> Result | None:
    if not (found := RATIO.match(line)):
        return None
    verdict, name, measured, way, target = found.groups()
    margin = (float(measured) / Fraction(target)) ** (1 if way == "≥" else -1)
    return Result(name, f"{measured} ({way} {target})", verdict == "met", margin)


def bar(row: int, result: Result) -> str:
    y, length = ROW * (row + 2), PIXELS_PER_DOUBLING * max(-0.8, min(1.2, math.log2(result.margin)))
    colour, word = ("#2a7ab0", "") if result.is_met else ("#d1611a", ", missed")
    return (
        f'<text x="10" y="{y}">{escape(result.name)}</text>'
        f'<rect x="{TARGET_X + min(length, 0):.0f}" y="{y - 11}" width="{max(abs(length), 2):.0f}" height="14" '
        f'fill="{colour}"/><text x="{TARGET_X + max(length, 0) + 8:.0f}" y="{y}">{result.label}{word}</text>'
    )


def main() -> None:
    results = [result for result in map(read, sys.stdin) if result]
    if not results:
        sys.exit("the input has no ratios; give it the output of `cargo bench --bench targets`")
    height = ROW * (len(results) + 2)
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" ', end=""
    )
    print(f'font-size="12"><rect width="{WIDTH}" height="{height}" fill="white"/>')
    print(f'<text x="{TARGET_X}" y="16" text-anchor="middle">worse ← target → better</text>')
    print("\n".join(bar(row, result) for row, result in enumerate(results)))
    print(f'<path d="M{TARGET_X} {ROW}V{height}" stroke="black"/></svg>')


if __name__ == "__main__":
    main()
