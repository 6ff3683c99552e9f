import json

import pytest

from tests.engine.models import GOLDEN_PATH, TINY, write_tiny


@pytest.fixture(scope="session")
def golden():
    return json.loads(GOLDEN_PATH.read_text())


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Each tiny model's folder."""
    return {name: write_tiny(name, tmp_path_factory.mktemp(name)) for name in TINY}
