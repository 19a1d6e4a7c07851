import os

import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits
from typer.testing import CliRunner

from worldprobe.cli.main import app

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# The tests already run on every core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
threadpool_limits(1)


@pytest.fixture
def command():
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
