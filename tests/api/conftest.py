import pytest

import harness
import tiny_tools


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, tiny_model):
    """Shared by the tests that leave it as they found it."""
    settings = {"served_name": "org/tiny", "max_context": 1024, "cpu_threads": 1}
    with harness.Daemon(tmp_path_factory.mktemp("daemon"), tiny_model, **settings) as running:
        yield running


@pytest.fixture(scope="module")
def tool_daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    with harness.Daemon(folder, tiny_tools.write_model(folder / "model"), cpu_threads=1) as running:
        yield running
