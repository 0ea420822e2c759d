"""The files in deploy/, with the real programs that read them. `.ci/deploy` installs those, and runs this."""

import pytest
from lab import Lab
from programs import Programs


@pytest.fixture
def programs():
    programs = Programs()
    yield programs
    programs.stop()


@pytest.fixture
def lab(tmp_path, programs):
    return Lab(tmp_path, programs)
