"""Your own CUDA kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from . import _dtypes
from ._errors import KernelError
from ._ops import op
from ._tensor import Tensor

Term = int | float | str
Terms = Term | Sequence[Term]


class Kernel:
    """CUDA C++ or PTX, to call on tensors or in a graph function. Connect with ``own_kernels=True``.

    A term is a number, ``"$0"`` for a pointer to the first operand, ``"$out"`` for one to the result,
    ``"size($0)"``, or ``"dim($0, -1)"``. The server checks them against the kernel's signature.

    Args:
        source: The code.
        entry: The kernel's name, such as ``add`` or ``scale<float>``.
        arguments: One term for each parameter.
        ptx: Whether the code is PTX.
        dtype: Of the result; by default that of the first operand.
        shape: Of the result, in terms; by default that of the first operand.
        writes: The positions of the operands that the kernel overwrites.
        block: Up to three terms; 256 by default.
        threads: Up to three terms; by default one thread for each element of the result.
        grid: The same, counted in blocks.
        shared_bytes: Dynamic shared memory.
    """

    def __init__(
        self,
        source: str,
        entry: str,
        arguments: Sequence[Term],
        *,
        ptx: bool = False,
        dtype: Any = None,
        shape: Terms | None = None,
        writes: Sequence[int] = (),
        block: Terms | None = None,
        threads: Terms | None = None,
        grid: Terms | None = None,
        shared_bytes: Term | None = None,
    ) -> None:
        if isinstance(arguments, str):
            raise KernelError('arguments is a list with one term for each parameter, such as ["$0", "$out"]')
        terms = {"shape": shape, "block": block, "threads": threads, "grid": grid, "shared_bytes": shared_bytes}
        self._attributes: dict[str, Any] = {
            "ptx" if ptx else "source": source,
            "entry": entry,
            "arguments": _texts(arguments),
            **{name: _texts(given) for name, given in terms.items() if given is not None},
            **({} if dtype is None else {"dtype": _dtypes.name_of(dtype)}),
            **({"writes": tuple(writes)} if writes else {}),
        }

    def __call__(self, *operands: Any) -> Tensor:
        """Queues the kernel. The first call compiles it, and the compiler's errors show in what depends on it.

        Without ``$out`` among the arguments, the result is empty.
        """
        return op("Kernel", *operands, **self._attributes)

    def __repr__(self) -> str:
        return f"<telegpu.Kernel {self._attributes['entry']}>"


def _texts(terms: Terms) -> tuple[str, ...]:
    return tuple(map(str, terms if isinstance(terms, list | tuple) else [terms]))
