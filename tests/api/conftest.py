import pytest

import harness
import tiny


@pytest.fixture(scope="session")
def endless_model(tmp_path_factory):
    """A tiny model whose context is so long that no test waits for a request to fill it."""
    return tiny.write(tmp_path_factory.mktemp("models") / "endless", max_position_embeddings=131072)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, tiny_model):
    """Shared by the tests that leave it as they found it."""
    settings = {"served_name": "org/tiny", "max_context": 1024, "cpu_threads": 1}
    with harness.Daemon(tmp_path_factory.mktemp("daemon"), tiny_model, **settings) as running:
        yield running
