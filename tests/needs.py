"""Packages that only some tests need."""

import importlib.util
import os

import pytest


def require(*packages):
    """Skip the test without them, except in CI, where a skip would hide it for good."""
    for name in packages:
        if not importlib.util.find_spec(name.replace("-", "_")):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}")
