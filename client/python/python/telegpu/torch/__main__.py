"""Runs a script that was written for "cuda" on the device "telegpu": python -m telegpu.torch SCRIPT [ARGUMENT...]"""

import argparse
import os
import runpy
import sys

from ._cuda import stand_in_for_cuda


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m telegpu.torch", description='Runs a script that was written for "cuda".'
    )
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if not os.path.exists(given.script):
        parser.error(f"there is no file {given.script!r}")
    sys.argv = [given.script, *given.arguments]
    sys.path[0] = os.path.dirname(os.path.abspath(given.script))
    with stand_in_for_cuda():
        runpy.run_path(given.script, run_name="__main__")


if __name__ == "__main__":
    main()
