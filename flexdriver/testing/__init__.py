"""The conformance suite, for a backend in any package. It needs pytest.

class TestAcme(Conformance):
    @pytest.fixture
    def rig(self, tmp_path):
        return Rig(open=lambda installation: make_backend(tmp_path, TABLE, installation), ...)
"""

import pytest

pytest.register_assert_rewrite("flexdriver.testing.conformance")

from flexdriver.testing.conformance import Conformance, KnownNodes, Rig, make_backend, options  # noqa: E402

__all__ = ["Conformance", "KnownNodes", "Rig", "make_backend", "options"]
