"""Each rank reads its own slices and nothing else, and they arrive where the forward pass looks for them."""

import json
import os
import subprocess

import numpy as np
import pytest

import harness
import tiny

LOAD = harness.BUILD / "tests" / "model" / "tool_load"
QKV, OUTPUT, GATE_UP, DOWN, EMBEDDING, HEAD = 1, 5, 8, 9, 10, 12  # from the Weight enum


def run(folder, rank, ranks, dtype):
    command = [LOAD, folder, str(rank), str(ranks), dtype, folder / "block"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def load(folder, rank=0, ranks=1, dtype="f32"):
    """The tool's report, and a function from a Weight to its matrix."""
    result = run(folder, rank, ranks, dtype)
    assert result.returncode == 0, result.stderr
    report, block = json.loads(result.stdout), (folder / "block").read_bytes()
    assert all(offset % 256 == 0 for offset, _, _ in report["weights"])
    assert 0 <= len(block) - report["loaded"] < 256

    def matrix(weight):
        offset, rows, columns = report["weights"][weight]
        layout = {"f32": "<f4", "f16": "<f2"}[dtype]
        return np.frombuffer(block, layout, rows * columns, offset).reshape(rows, columns)

    return report, matrix


def refusal(folder, ranks=1):
    result = run(folder, 0, ranks, "f32")
    assert result.returncode == os.EX_CONFIG, result
    return result.stderr


def padded_rows(matrix, rank, size):
    own = matrix[rank * size : (rank + 1) * size]
    return np.pad(own, [(0, size - len(own)), (0, 0)])


@pytest.mark.parametrize(("dtype", "layout"), [("f32", "<f4"), ("f16", "<f2")])
def test_slices_are_stacked_replicated_and_padded_with_zeroes(tmp_path, dtype, layout):
    changes = {"num_key_value_heads": 2}
    tiny.write(tmp_path, "mistral", **changes)
    tensors = tiny.weights(tiny.FAMILIES["mistral"].config | changes)
    stored = {name.split(".")[-2]: t.astype(layout) for name, t in tensors.items() if "layers.1" not in name}
    for rank in range(4):
        _, matrix = load(tmp_path, rank, 4, dtype)
        heads = [("q_proj", rank), ("k_proj", rank // 2), ("v_proj", rank // 2)]
        expected = {
            QKV: np.vstack([padded_rows(stored[name], head, 64) for name, head in heads]),
            OUTPUT: padded_rows(stored["o_proj"].T, rank, 64).T,
            GATE_UP: np.vstack([padded_rows(stored[name], rank, 56) for name in ["gate_proj", "up_proj"]]),
            DOWN: padded_rows(stored["down_proj"].T, rank, 56).T,
            EMBEDDING: padded_rows(stored["embed_tokens"], rank, 128),  # the last rank's is all padding
            HEAD: padded_rows(stored["lm_head"], rank, 128),
        }
        for weight, values in expected.items():
            np.testing.assert_array_equal(matrix(weight), values)


def test_a_matrix_larger_than_one_upload_arrives_whole(tmp_path):
    changes = {"vocab_size": 40001, "tie_word_embeddings": True, "num_hidden_layers": 1}
    tiny.write(tmp_path, "mistral", **changes)
    stored = tiny.weights(tiny.FAMILIES["mistral"].config | changes)["model.embed_tokens.weight"]
    np.testing.assert_array_equal(load(tmp_path)[1](EMBEDDING), padded_rows(stored, 0, 40064))


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_a_rank_reads_only_its_slice(tmp_path, ranks):
    changes = {"vocab_size": 512}
    tiny.write(tmp_path, "llama3", **changes)
    tensors = tiny.weights(tiny.FAMILIES["llama3"].config | changes)

    def parts(name):
        return 1 if "norm" in name else min(ranks, 2) if "k_proj" in name or "v_proj" in name else ranks

    # A slice of columns takes one read for each row; every other slice takes one in all.
    split_rows = sum(
        len(t) for name, t in tensors.items() if ranks > 1 and ("o_proj" in name or "down" in name)
    )
    for rank in range(ranks):
        report, _ = load(tmp_path, rank, ranks, "bf16")
        if report["read_bytes"] < 0:
            pytest.skip("this kernel does not count a process's reads")
        assert report["read_bytes"] == sum(2 * tensor.size // parts(name) for name, tensor in tensors.items())
        assert report["read_calls"] <= len(tensors) + split_rows + 2  # the tool's own


@pytest.mark.parametrize("stored_as", ["model.embed_tokens.weight", "lm_head.weight"])
def test_tied_matrices_share_memory_under_either_name(tmp_path, stored_as):
    tensors = tiny.weights(tiny.FAMILIES["qwen3"].config)
    tensors[stored_as] = tensors.pop("model.embed_tokens.weight")
    tiny.write_weights(tiny.write(tmp_path, "qwen3"), tensors, "float32")
    report, matrix = load(tmp_path)
    assert report["weights"][HEAD] == report["weights"][EMBEDDING]
    np.testing.assert_array_equal(matrix(HEAD), tensors[stored_as])


def test_a_stored_head_is_used_although_the_configuration_says_tied(tmp_path):
    tensors = tiny.weights(tiny.FAMILIES["qwen3"].config | {"tie_word_embeddings": False})
    tiny.write_weights(tiny.write(tmp_path, "qwen3"), tensors, "float32")
    _, matrix = load(tmp_path)
    np.testing.assert_array_equal(matrix(HEAD), tensors["lm_head.weight"])
    np.testing.assert_array_equal(matrix(EMBEDDING), tensors["model.embed_tokens.weight"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2.input_layernorm.weight"),
        ({"tie_word_embeddings": False}, "has no tensor lm_head.weight"),
        ({"attention_bias": True}, "has no tensor model.layers.0.self_attn.q_proj.bias"),
        ({"vocab_size": 321}, "model.embed_tokens.weight is 320 by 128"),
        ({"head_dim": 64}, "config.json implies 256 by 128"),
    ],
)
def test_tensors_that_do_not_fit_the_configuration_are_named(tmp_path, changes, cause):
    tiny.write(tmp_path, "qwen3")
    (tmp_path / "config.json").write_text(json.dumps(tiny.FAMILIES["qwen3"].config | changes))
    assert cause in refusal(tmp_path)


def test_integer_weights_are_refused_by_type(tmp_path):
    path = tiny.write(tmp_path, "mistral") / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(b'"F32"', b'"I32"', 1))
    assert "model.embed_tokens.weight is I32" in refusal(tmp_path)


def test_a_rank_count_that_does_not_divide_lists_those_that_do(tmp_path):
    assert refusal(tiny.write(tmp_path, "llama3"), ranks=3).endswith("these counts work: 1, 2, 4, 8")
    tiny.write(tmp_path, "llama3", num_attention_heads=12, num_key_value_heads=3)
    assert refusal(tmp_path, ranks=2).endswith("these counts work: 1, 3, 6, 12")
