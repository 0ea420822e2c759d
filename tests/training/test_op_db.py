"""PyTorch's own table of operators and sample inputs, against PyTorch's own device."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

SAMPLES = 1000 if os.environ.get("TELEGPU_TEST_ALL") else 6
SHARDS = min(os.cpu_count(), 12)
# The values and the gradients that agree, for the release that CI installs. Others have other entries.
PINNED = {"2.16": (521, 437)}
FLOOR = 480, 400


def test_no_entry_is_wrong_and_most_agree(python):
    with ThreadPoolExecutor(SHARDS) as pool:
        outputs = pool.map(
            lambda shard: python(Path(__file__).with_name("op_db.py"), SAMPLES, shard, SHARDS), range(SHARDS)
        )
        lines = [line for output in outputs for line in output.splitlines()]
    entries = [json.loads(line) for line in lines if line.startswith("{")]
    print(*(line for line in lines if line.startswith("only the CPU")), sep="\n")
    parts = "values", "gradients"
    assert [
        (each["name"], each[part]) for each in entries for part in parts if each[part][0] in ("wrong", "crashed")
    ] == []
    counts = tuple(sum(each[part][0] == "agrees" for each in entries) for part in parts)
    print(f"of {len(entries)} entries, the values and the gradients agree for {counts}")
    least = PINNED.get(".".join(torch.__version__.split(".")[:2]), FLOOR)
    assert counts[0] >= least[0] and counts[1] >= least[1], counts
