"""4-bit floats and 8-bit integers reach the device with their values, at their stored size.

test_kinds.py holds the tests' packers to each format's own library.
"""

import json

import numpy as np
import pytest

import harness
import tiny
import tiny_kinds
import tiny_quantised
from loading import load, padded_rows, plan, refusal, write_packed

FOLDERS = harness.ROOT.parent / "shared" / "cases" / "folders"
MODELOPT = tiny_quantised.modelopt("NVFP4")
FORMATS = {
    "modelopt": MODELOPT,
    "nvfp4": tiny_quantised.compressed(packing="nvfp4-pack-quantized", **tiny_quantised.NVFP4),
    "mxfp4": tiny_quantised.compressed(packing="mxfp4-pack-quantized", **tiny_quantised.MXFP4),
    "gptq8": tiny_quantised.GPTQ | {"bits": 8, "group_size": 32, "sym": False},
    "packed8": tiny_quantised.compressed(
        type="int", num_bits=8, strategy="group", group_size=32, symmetric=False
    ),
    "bytes": tiny_quantised.compressed(packing="int-quantized", type="int", num_bits=8, strategy="channel"),
}
DOWN = "model.layers.0.mlp.down_proj."


def values_of(settings, matrix):
    columns = matrix.codes.shape[1]
    groups = tiny_quantised.groups_of(matrix.order, columns, columns // matrix.scales.shape[1])
    if matrix.zeros is not None:
        return (matrix.codes.astype("<f4") - matrix.zeros[:, groups]) * matrix.scales[:, groups]
    whole = 1 if matrix.global_scale is None else matrix.global_scale
    factor = whole if settings["quant_method"] == "modelopt" else np.float32(1) / whole
    return tiny_quantised.E2M1[matrix.codes] * (matrix.scales[:, groups] * factor)


def write(folder, settings, damage=None, **changes):
    """One layer, with its projections and its head quantised. Returns its matrices by module."""
    config = tiny_kinds.KINDS["awq"] | {"num_hidden_layers": 1, "vocab_size": 296} | changes
    config |= {"quantization_config": settings}

    def quantise(key, shape):
        matrix = tiny_quantised.seeded(settings, key, shape, 1)
        return tiny_quantised.pack(settings, matrix), values_of(settings, matrix)

    return write_packed(folder, config, r"(_proj|lm_head)\.weight$", quantise, damage)


@pytest.mark.parametrize("form", FORMATS)
def test_each_format_keeps_its_type_and_values_where_ranks_cut_it(tmp_path, form):
    values = write(tmp_path, FORMATS[form], intermediate_size=352)
    for rank, ranks, width, tokens in [(0, 1, 352, 320), (1, 2, 192, 192), (1, 4, 96, 128), (3, 4, 96, 128)]:
        report, matrix = load(tmp_path, rank, ranks)
        gate_up = [padded_rows(values[f"mlp.{part}_proj"], rank, width) for part in ["gate", "up"]]
        np.testing.assert_array_equal(matrix("gate_up"), np.vstack(gate_up))
        down = values["mlp.down_proj"][:, rank * width : (rank + 1) * width]
        np.testing.assert_array_equal(matrix("down")[:, : down.shape[1]], down)
        assert np.isfinite(matrix("down")).all()  # its padding meets only zeroes
        np.testing.assert_array_equal(matrix("head"), padded_rows(values["lm_head"], rank, tokens))
        types = {report["weights"][weight][3] for weight in ["qkv", "gate_up", "down", "head"]}
        assert types == {tiny_quantised.type_of(FORMATS[form])}


@pytest.mark.parametrize("form", FORMATS)
def test_a_matrix_that_ranks_cut_within_a_block_is_multiplied_out(tmp_path, form):
    values = write(tmp_path, FORMATS[form], head_dim=40)
    report, matrix = load(tmp_path, 3, 4)
    assert report["weights"]["output"][3] == "f32"
    np.testing.assert_array_equal(matrix("output"), values["self_attn.o_proj"][:, 120:160])


def test_bytes_may_be_in_activation_order(tmp_path):
    values = write(tmp_path, FORMATS["gptq8"] | {"desc_act": True})
    report, matrix = load(tmp_path)
    order = np.fromfile(tmp_path / "block", "<i4", 384, offset=report["orders"]["down"])
    assert report["weights"]["down"][3] == "int8"
    np.testing.assert_array_equal(matrix("down"), values["mlp.down_proj"][:, order])


def test_symmetric_awq_needs_no_zero_points(tmp_path):
    settings = tiny_quantised.AWQ | {"zero_point": False, "sym": True}
    values = write(tmp_path, settings, lambda tensors, _: tensors.pop(DOWN + "qzeros"))
    np.testing.assert_array_equal(load(tmp_path)[1]("down"), values["mlp.down_proj"])


@pytest.mark.parametrize("left", ['{"quantization": {"quant_algo": "W4A8_AWQ"}}', "{"])
def test_modelopts_file_is_not_read_beside_weights_that_are_all_floats(tmp_path, left):
    expected = load(tiny.write(tmp_path, "qwen2"))[0]
    (tmp_path / "hf_quant_config.json").write_text(left)
    assert load(tmp_path)[0]["weights"] == expected["weights"]


@pytest.mark.parametrize("module", ["experts", "moe.experts"])
def test_gemmas_experts_are_found_one_by_one(tmp_path, module):
    tensors, downs = tiny_kinds.weights("gemma4_moe"), []
    for name in [name for name in tensors if ".experts." in name]:
        layer, _, stacked = name.partition("experts.")
        count, rows, columns = tensors.pop(name).shape
        parts = ["down"] if stacked == "down_proj" else ["gate", "up"]
        for key in (f"{layer}{module}.{i}.{part}_proj." for i in range(count) for part in parts):
            matrix = tiny_quantised.seeded(MODELOPT, key, (rows // len(parts), columns), 1)
            tensors |= {key + word: part for word, part in tiny_quantised.pack(MODELOPT, matrix).items()}
            downs += [values_of(MODELOPT, matrix)] if "layers.0." in key and "down" in key else []
    report, matrix = load(tiny_kinds.write(tmp_path, "gemma4_moe", tensors, quantization_config=MODELOPT))
    assert report["weights"]["experts_down"][3] == "nvfp4"
    np.testing.assert_array_equal(matrix("experts_down")[:, : downs[0].shape[1]], np.vstack(downs))


def test_a_quantisation_that_only_modelopts_file_declares_is_read(tmp_path):
    values = write(tmp_path, MODELOPT, lambda _, config: config.pop("quantization_config"))
    assert "no quantization_config for that packing" in refusal(tmp_path)
    declared = tmp_path / "hf_quant_config.json"
    declared.write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    assert "hf_quant_config.json: quantisation (modelopt): the quant_algo W4A8_AWQ" in refusal(tmp_path)
    declared.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4", "group_size": 16}}))
    np.testing.assert_array_equal(load(tmp_path)[1]("down"), values["mlp.down_proj"])


@pytest.mark.parametrize(
    ("form", "word", "tensor", "cause"),
    [
        ("modelopt", "weight_scale_2", None, f"has no tensor {DOWN}weight_scale_2"),
        ("modelopt", "weight_scale_2", np.ones(2), "implies 1 by 1"),
        ("modelopt", "weight_scale", np.ones((256, 24)), "is F32, but config.json implies F8_E4M3"),
        ("nvfp4", "weight_global_scale", None, f"has no tensor {DOWN}weight_global_scale"),
        ("mxfp4", "weight_scale", tiny.Typed("U8", np.ones((256, 24), "u1")), "implies 256 by 12"),
        ("bytes", "weight_scale", None, f"has no tensor {DOWN}weight_scale"),
    ],
)
def test_tensors_that_do_not_fit_are_named(tmp_path, form, word, tensor, cause):
    def damage(tensors, _):
        del tensors[DOWN + word]
        tensors |= {} if tensor is None else {DOWN + word: tensor}

    write(tmp_path, FORMATS[form], damage)
    assert cause in refusal(tmp_path)


# The sizes are worked out from each model's shapes, with the stored bits of each part and no vision tower.
@pytest.mark.skipif(not FOLDERS.exists(), reason="the published configurations in ../shared are absent")
@pytest.mark.parametrize(
    ("folder", "gigabytes", "types", "fp8_activations"),
    [
        ("autoround", 18.1, {"channels": "int4", "down": "int4", "head": "bf16"}, False),
        ("awq-symmetric", 6.2, {"qkv": "int4", "head": "bf16"}, False),
        ("nvfp4-undeclared", 134.1, {"qkv": "nvfp4", "experts_down": "nvfp4", "head": "bf16"}, False),
        ("nvidia--Gemma-4-26B-A4B-NVFP4", 17.6, {"down": "bf16", "experts_down": "nvfp4"}, False),
        ("nvidia--Gemma-4-31B-IT-NVFP4", 31.5, {"qkv": "bf16", "down": "nvfp4"}, False),
        ("nvidia--Llama-3.1-70B-Instruct-FP8", 72.7, {"qkv": "fp8", "head": "bf16"}, True),
        ("nvidia--Qwen3.6-27B-NVFP4", 20.2, {"channels": "fp8", "down": "nvfp4", "head": "nvfp4"}, True),
        ("openai--gpt-oss-120b", 65.3, {"qkv": "bf16", "experts_down": "mxfp4", "head": "bf16"}, False),
        ("unsloth--Qwen3.8-27B-NVFP4", 21.6, {"channels": "fp8", "down": "nvfp4", "head": "fp8"}, True),
    ],
)
def test_published_folders_are_planned_at_their_size(folder, gigabytes, types, fp8_activations):
    report = plan(FOLDERS / folder)
    assert {weight: report["weights"][weight][3] for weight in types} == types
    assert report["bytes"] / 1e9 == pytest.approx(gigabytes, rel=0.01)
    assert report["fp8_activations"] == fp8_activations
