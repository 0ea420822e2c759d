"""Fill the tables of docs/performance.md from the benchmarks' output.

Each log holds the output of one run. Where several have a figure, the page gets the run with the median. A table whose
part is in no log stays as it is.
"""

import argparse
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).resolve().parent.parent / "docs" / "performance.md"
FIGURE = re.compile(r"(met|MISS| {4}) +(.+?): (.+?)(?: \(target: (.+)\))?$")
TABLE = re.compile(r"(<!-- parts: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e-?\d+)?")


class Figure(NamedTuple):
    measured: str
    target: str
    is_missed: bool

    def leading_number(self) -> float:
        number = NUMBER.search(self.measured)
        return float(number[0]) if number else 0


# The runs of each figure are found by its part, and then by its name.
Parts = dict[str, dict[str, list[Figure]]]


def read(logs: list[Path]) -> Parts:
    parts: Parts = defaultdict(lambda: defaultdict(list))
    for log in logs:
        part = None
        for line in log.read_text(encoding="utf-8").splitlines():
            if line.startswith("# "):
                part = line.removeprefix("# ")
            elif part and (found := FIGURE.match(line)):
                verdict, name, measured, target = found.groups(default="")
                if target == "no error":
                    raise SystemExit(f"error: {log}: the part {part} failed ({measured}); run it again")
                parts[part][name].append(Figure(measured, target, verdict == "MISS"))
    return dict(parts)


def row(name: str, runs: list[Figure]) -> str:
    # Of two middle runs, the page gets a miss or else the worse one, so that it never flatters. `max` keeps the first of equals.
    is_less_better = not runs[0].target.startswith("≥")
    runs = sorted(runs, key=Figure.leading_number, reverse=is_less_better)
    median = max(runs[(len(runs) - 1) // 2 : len(runs) // 2 + 1], key=lambda figure: figure.is_missed)
    verdict = "**missed:** " if median.is_missed else ""
    return f"| {name} | {median.target} | {verdict}{median.measured} | {len(runs)} |\n"


def fill(table: re.Match[str], parts: Parts) -> str:
    names = table[2].split()
    missing = [name for name in names if name not in parts]
    if missing == names:
        return table[0]
    if missing:
        raise SystemExit(f"error: one table has the parts {names}, and no log has {missing}; run those too")
    rows = [row(name, runs) for part in names for name, runs in parts[part].items()]
    return "".join([table[1], "| what | target | measured | runs |\n|---|---|---|---|\n", *rows, table[3]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", type=Path, metavar="LOG")
    parts = read(parser.parse_args().logs)
    page = TABLE.sub(lambda table: fill(table, parts), PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
