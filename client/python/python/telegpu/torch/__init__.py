"""Train with PyTorch on a telegpu server's GPU.

    import telegpu.torch

    model.to("telegpu")

Importing this registers the device ``"telegpu"``, and the ``torch.compile`` back end of the same name. The device
connects as `telegpu.connect` would, unless `use` gives it a client. docs/guides/training.md is the manual.
"""

from . import _backend

# isort: split
from . import _attention, _autocast, _compile, _optimisers, _patches, _registry
from ._capture import Captured, capture
from ._device import manual_seed, synchronize, use
from ._generators import get_rng_state, set_rng_state
from ._missing import allow_cpu_fallback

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

vars(_backend.module).update(get_rng_state=get_rng_state, set_rng_state=set_rng_state)
_registry.register()
_attention.register()
_autocast.register()
_optimisers.register()
_patches.apply()
_compile.register()
