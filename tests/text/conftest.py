import json
import shutil

import pytest

import tiny
from answer_driver import MARKERS, Tool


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
