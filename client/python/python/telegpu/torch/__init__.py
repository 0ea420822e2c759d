"""Train with PyTorch on a telegpu server's GPU.

    import telegpu.torch

    model.to("telegpu")

Importing this registers the device ``"telegpu"``, and the ``torch.compile`` back end of the same name. The device
connects as `telegpu.connect` would, unless `use` gives it a client. docs/guides/training.md is the manual.
"""

from .._aten._device import manual_seed, synchronize, use
from .._aten._generators import get_rng_state, set_rng_state
from .._aten._missing import allow_cpu_fallback
from . import _compile, _name, _optimisers, _patches
from ._capture import Captured, capture

__all__ = [
    "Captured",
    "allow_cpu_fallback",
    "capture",
    "get_rng_state",
    "manual_seed",
    "set_rng_state",
    "synchronize",
    "use",
]

_name.register()
_optimisers.register()
_patches.apply()
_compile.register()
