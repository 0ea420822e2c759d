"""MiniLM-L6 in ONNX Runtime, on the CPU. The benchmark `targets` asks for one figure a line."""

import shutil
import statistics
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from peers import answer_questions, seconds_for


def download(path: str) -> float:
    """Copies the published model to that path, and returns its size."""
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    return Path(path).stat().st_size


def run(path: str, batch: str, length: str) -> float:
    """Returns the median seconds of a run. The session ends with it, since its idle threads would keep the cores busy."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    ones = np.ones((int(batch), int(length)), np.int64)
    inputs = {each.name: ones for each in session.get_inputs()}
    return statistics.median(seconds_for(lambda: session.run(None, inputs)) for _ in range(9))


if __name__ == "__main__":
    answer_questions([download, run])
