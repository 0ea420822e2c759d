"""Names the device, which also makes it PyTorch's accelerator for the whole process."""

from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from .._aten import _backend

NAME = "telegpu"


def register() -> None:
    _setup_privateuseone_for_python_backend(NAME, _backend.module, device_guard=_backend.guard)
