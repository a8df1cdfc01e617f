"""The models that tests share. Each is made or fetched once in a session, and must not be changed.

Also, which tests are `timed`.
"""

import gc
import os
import pathlib
import subprocess

import pytest

import harness
import tiny

TRAINED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Where the tests of faults live. They are timed unless they compute with the trained model.
TIMED_FOLDERS = {"cluster", "comm", "daemon", "engine", "supervise"}


def pytest_configure():
    """Python looks for cycles after every 700 new objects, which took a fifth of its time."""
    gc.set_threshold(50_000)


def pytest_collection_finish():
    """What has been imported stays, so no search for cycles need visit it."""
    gc.freeze()


def pytest_ignore_collect(collection_path, config):
    """Spares each process of the timed run the seconds that importing all the other tests takes."""
    if config.option.markexpr.startswith("timed") and collection_path.match("test_*.py"):
        is_timed = collection_path.parent.name in TIMED_FOLDERS or "mark.timed" in collection_path.read_text()
        return None if is_timed else True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in TIMED_FOLDERS and "trained_model" not in item.fixturenames:
            item.add_marker("timed")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A seeded Llama folder with a tokenizer and a chat template, which splits over 1, 2, 4 and 8 ranks."""
    return tiny.write(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def endless_model(tmp_path_factory):
    """A tiny model whose context is so long that no test waits for a request to fill it."""
    return tiny.write(tmp_path_factory.mktemp("models") / "endless", max_position_embeddings=131072)


@pytest.fixture(scope="session")
def trained_model():
    """SmolLM2's folder in the Hugging Face cache, which splits over 1, 3 and 9 ranks."""
    pull = subprocess.run([harness.TPD, "pull", TRAINED_MODEL], capture_output=True, text=True, timeout=900)
    if pull.returncode in (os.EX_UNAVAILABLE, os.EX_CONFIG):
        harness.lack(f"cannot get {TRAINED_MODEL}: {pull.stderr.strip()[-400:]}")
    assert pull.returncode == 0, pull.stderr
    return pathlib.Path(pull.stdout.strip())
