"""What the fixtures of cluster labs share."""

import pytest

EITHER_FRONT_END = ["flexvolume", pytest.param("csi", marks=pytest.mark.csi)]
"""The params of a fixture whose tests are to run once for each."""
