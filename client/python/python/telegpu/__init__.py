"""Use another machine's GPUs from NumPy and PyTorch.

    gpu = telegpu.connect("host:7171")
    c = gpu.gemm(a, b)                    # arrays in, an array out
    w = gpu.tensor(b)                     # stays on the device
    y = telegpu.relu(a @ w + 1).numpy()   # only this waits

docs/guides/python.md is the manual.
"""

import atexit
import os
import pkgutil

from . import _native, _numpy  # noqa: F401 (_numpy registers NumPy's functions)
from ._client import Client, connect, doctor, local, models
from ._doctor import Finding, Report
from ._errors import (
    AccessError,
    BusyError,
    CancelledError,
    DeviceError,
    DTypeError,
    Error,
    ForkError,
    GradientError,
    GraphError,
    KernelError,
    LeaseLostError,
    LimitError,
    NotFoundError,
    OutOfMemoryError,
    OutOfRangeError,
    PrecisionError,
    RequestError,
    ShapeError,
    UnreachableError,
    UnsupportedError,
)
from ._function import Function, graph
from ._graphs import Graph, Outputs, Spec
from ._inspection import Inspection
from ._kernel import Kernel
from ._ops import (
    attention,
    broadcast_to,
    ceil,
    clip,
    concatenate,
    cos,
    erf,
    exp,
    floor,
    gelu,
    layer_norm,
    log,
    maximum,
    minimum,
    op,
    packed_attention,
    relu,
    rms_norm,
    sigmoid,
    sin,
    softmax,
    split,
    sqrt,
    stack,
    tanh,
    topk,
    where,
)
from ._pytorch import Module
from ._served import ModelInfo, Models, ModelTrial, Rank, ServedModel
from ._server import Server
from ._tensor import Tensor, matmul

__version__ = _native.VERSION
# Code that protoc generates lies in the package telegpu.v1, which must be found beside this one.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = [
    "AccessError",
    "BusyError",
    "CancelledError",
    "Client",
    "DTypeError",
    "DeviceError",
    "Error",
    "Finding",
    "ForkError",
    "Function",
    "GradientError",
    "Graph",
    "GraphError",
    "Inspection",
    "Kernel",
    "KernelError",
    "LeaseLostError",
    "LimitError",
    "ModelInfo",
    "ModelTrial",
    "Models",
    "Module",
    "NotFoundError",
    "OutOfMemoryError",
    "OutOfRangeError",
    "Outputs",
    "PrecisionError",
    "Rank",
    "Report",
    "RequestError",
    "ServedModel",
    "Server",
    "ShapeError",
    "Spec",
    "Tensor",
    "UnreachableError",
    "UnsupportedError",
    "attention",
    "broadcast_to",
    "ceil",
    "clip",
    "concatenate",
    "connect",
    "cos",
    "doctor",
    "erf",
    "exp",
    "floor",
    "gelu",
    "graph",
    "layer_norm",
    "local",
    "log",
    "matmul",
    "maximum",
    "minimum",
    "models",
    "op",
    "packed_attention",
    "relu",
    "rms_norm",
    "sigmoid",
    "sin",
    "softmax",
    "split",
    "sqrt",
    "stack",
    "tanh",
    "topk",
    "where",
]

atexit.register(_native.shut_down)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_native.after_fork)
