"""Parts that a machine may lack, such as a scheduler."""

import os

import pytest


def skip_unless_required(variable, reason):
    """Skips the test, or fails it if the environment variable says that the part must be there."""
    (pytest.fail if os.environ.get(variable) else pytest.skip)(reason)
