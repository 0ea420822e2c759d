"""The model that model_peers.py gives Triton's Python back end: one CUDA graph for each power of two of rows."""

from typing import Any

import torch
import triton_python_backend_utils as triton
from model_peers import INPUTS, embedder


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        # By DLPack, since this back end's NumPy calls are for NumPy 1.
        parts = [triton.get_input_tensor_by_name(request, name) for name in INPUTS for request in requests]
        rows = torch.cat([torch.from_dlpack(part.to_dlpack()) for part in parts]).view(3, len(requests), -1)
        results = embedder(1 << (len(requests) - 1).bit_length(), rows.shape[2])(rows)
        outputs = (triton.Tensor.from_dlpack("embedding", torch.to_dlpack(row)) for row in results.split(1))
        return [triton.InferenceResponse([output]) for output in outputs]
