import os

import pytest


@pytest.fixture
def seed():
    """Set PLUGDNN_TEST_SEED to draw other cases."""
    return int(os.environ.get("PLUGDNN_TEST_SEED", 0))
