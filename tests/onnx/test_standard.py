"""The ONNX standard's own cases. Each gives the standard's answer, or is refused."""

import collections
import os
import re
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from conftest import Refused
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

PINNED = {"passed": 1773, "rounded apart": 12, "as its steps give": 12, "drawn at random": 6, "refused": 425}
# A GPU rounds in another order, which takes one more case of 16-bit attention past its tolerance.
if os.environ.get("TELEGPU_TEST_BACKEND") == "cuda":
    PINNED |= {"passed": 1772, "rounded apart": 13}
# Each names what it is that telegpu lacks.
REFUSALS = "not supported|only its first output|always saturates|known rank"


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | float | int) else value


def agrees(result, expected, rtol, atol):
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return False
    if expected.dtype.kind in "biu":
        return np.array_equal(result, expected)
    wide = result.astype(np.float64), expected.astype(np.float64)
    return np.allclose(*wide, rtol=rtol, atol=atol, equal_nan=True)


def in_opset_7_if_it_means_the_same(model):
    """A case has the opset in which its operator last changed, which for some is older."""
    for opset in model.opset_import:
        if opset.domain == "" and opset.version < 7:
            changes = [onnx.defs.get_schema(node.op_type, 7).since_version for node in model.graph.node]
            opset.version = 7 if max(changes) <= opset.version else opset.version
    return model


def verdict(desk, case):
    graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
    inputs = {put.name: as_array(x) for put, x in zip(graph.input, inputs, strict=True)}
    try:
        results = desk.run(in_opset_7_if_it_means_the_same(case.model), inputs)
    except Refused as refusal:
        return "refused" if re.search(REFUSALS, str(refusal)) else f"{case.name}: {refusal}"

    def matches(wanted, rtol):
        pairs = zip(graph.output, wanted, strict=True)
        return all(agrees(results[put.name], as_array(y), rtol, case.atol) for put, y in pairs)

    if matches(outputs, case.rtol):
        return "passed"
    # These expect NumPy's own draws, which the standard does not ask for. test_layers.py checks the distribution.
    if case.name.startswith("test_bernoulli") and np.isin(results["y"], [0, 1]).all():
        return "drawn at random"
    # In 16 bits, the case's tolerance is a step of the type or less, and so allows only one order of rounding.
    dtype = as_array(outputs[0]).dtype
    if re.match("test_attention.*(fp|bf)16", case.name) and matches(outputs, 2 * float(ml_dtypes.finfo(dtype).eps)):
        return "rounded apart"
    # These expect the operator's accuracy from steps that lose it, also in ONNX's own evaluator.
    is_spelled_out = re.match("test_logsoftmax_small.*expanded", case.name)
    if is_spelled_out and matches(ReferenceEvaluator(case.model).run(None, inputs), case.rtol):
        return "as its steps give"
    return f"{case.name} is wrong"


def test_every_case_passes_or_is_refused_and_the_manual_lists_what_passes(desk):
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    verdicts = [verdict(desk, case) for case in cases]
    assert collections.Counter(verdicts) == PINNED

    manual = (Path(__file__).parents[2] / "docs/guides/models.md").read_text()
    listed = set(re.findall("`(\\w+)`", manual.split("## Operators")[1].split("\n\n")[1]))
    passed = [case.model.graph for case, verdict in zip(cases, verdicts, strict=True) if verdict == "passed"]
    assert listed == {node.op_type for graph in passed for node in graph.node}
