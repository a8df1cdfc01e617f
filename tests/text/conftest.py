import json
import lzma
import shutil

import pytest

import harness
import tiny
from answer_driver import MARKERS, Tool
from grammar_driver import driver


@pytest.fixture(scope="module")
def tool(tiny_model, tmp_path_factory):
    """Its tokenizer has a token for each byte, and the markers as special tokens."""
    folder = tmp_path_factory.mktemp("markers")
    shutil.copy(tiny_model / "tokenizer_config.json", folder)
    tokenizer = json.loads((tiny_model / "tokenizer.json").read_text())
    added = tokenizer["added_tokens"]
    added += [added[0] | {"id": tiny.VOCABULARY + i, "content": text} for i, text in enumerate(MARKERS)]
    # Inside arguments, these would be the model's ordinary tokens.
    for token in added:
        token["special"] = token["content"] != "</tool_call>"
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with Tool(folder, tmp_path_factory.mktemp("template")) as running:
        yield running


@pytest.fixture(scope="module")
def ask(tiny_model):
    with driver(tiny_model) as function:
        yield function


@pytest.fixture(scope="module", params=["qwen3", "llama3_1", "llama2"])
def ask_real(request, tmp_path_factory):
    source, folder = (
        harness.REFERENCE_DATA / "tokenizers" / request.param,
        tmp_path_factory.mktemp("tokenizer"),
    )
    if not source.exists():
        pytest.skip(f"{source} is missing")
    (folder / "tokenizer.json").write_bytes(lzma.decompress((source / "tokenizer.json.xz").read_bytes()))
    shutil.copy(source / "tokenizer_config.json", folder)
    with driver(folder) as function:
        yield function
