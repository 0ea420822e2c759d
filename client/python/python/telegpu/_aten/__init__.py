"""PyTorch's operators on the engine, as a device that has no name yet.

Importing this changes nothing for a program's own tensors and cards. `telegpu.torch` names the device, and makes it
the process's accelerator.
"""

from . import _attention, _autocast, _backend, _registry

_backend.register()
_registry.register()
_attention.register()
_autocast.register()
