"""Each rank reads its own slices and nothing else, and they arrive where the forward pass looks for them."""

import itertools
import json
import re

import numpy as np
import pytest

import checkpoint_layout
import tiny
import tiny_kinds
import tiny_quantised
from loading import fp8_values, load, padded_rows, plan, refusal, run, write_packed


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
            "qkv": np.vstack([padded_rows(stored[name], head, 64) for name, head in heads]),
            "output": padded_rows(stored["o_proj"].T, rank, 64).T,
            "gate_up": np.vstack([padded_rows(stored[name], rank, 56) for name in ["gate_proj", "up_proj"]]),
            "down": padded_rows(stored["down_proj"].T, rank, 56).T,
            "embedding": padded_rows(stored["embed_tokens"], rank, 128),  # the last rank's is all padding
            "head": padded_rows(stored["lm_head"], rank, 128),
        }
        for weight, values in expected.items():
            np.testing.assert_array_equal(matrix(weight), values)


def test_a_matrix_larger_than_one_upload_arrives_whole(tmp_path):
    changes = {"vocab_size": 40001, "tie_word_embeddings": True, "num_hidden_layers": 1}
    tiny.write(tmp_path, "mistral", **changes)
    stored = tiny.weights(tiny.FAMILIES["mistral"].config | changes)["model.embed_tokens.weight"]
    np.testing.assert_array_equal(load(tmp_path)[1]("embedding"), padded_rows(stored, 0, 40064))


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
    assert report["weights"]["head"] == report["weights"]["embedding"]
    np.testing.assert_array_equal(matrix("head"), tensors[stored_as])


def test_a_stored_head_is_used_although_the_configuration_says_tied(tmp_path):
    tensors = tiny.weights(tiny.FAMILIES["qwen3"].config | {"tie_word_embeddings": False})
    tiny.write_weights(tiny.write(tmp_path, "qwen3"), tensors, "float32")
    _, matrix = load(tmp_path)
    np.testing.assert_array_equal(matrix("head"), tensors["lm_head.weight"])
    np.testing.assert_array_equal(matrix("embedding"), tensors["model.embed_tokens.weight"])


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


def test_recurrent_heads_limit_the_rank_counts_too(tmp_path):
    message = refusal(tiny_kinds.write(tmp_path, "yarn_partial", num_attention_heads=8), ranks=8)
    assert "4 value heads" in message and message.endswith("these counts work: 1, 2, 4")


# ---- Experts and hybrids


def write_noise(folder, config):
    """Returns the f32 tensors, and the first layer's by what follows the layer in their names."""
    shapes = {key: shape for shard in checkpoint_layout.shards(config) for key, shape in shard.items()}
    tensors = {key: tiny.noise(key, *shape) for key, shape in shapes.items()}
    tiny.write_folder(folder, config, tensors, "float32")
    return tensors, {key.split("layers.0.")[1]: value for key, value in tensors.items() if "layers.0." in key}


@pytest.mark.parametrize(
    ("count", "width", "ranks_for_each", "padded"),
    [
        (8, 512, 4, 128),  # slices that are wide enough
        (8, 256, 2, 128),  # halves of half of the experts
        (8, 80, 1, 96),  # whole ones
        (7, 80, 4, 32),  # which do not deal out evenly: ranks have all, some and none of 32 columns
    ],
)
def test_both_layouts_of_experts_give_the_same_shares(tmp_path, count, width, ranks_for_each, padded):
    config = tiny_kinds.HYBRID_EXPERTS | {"num_experts": count, "moe_intermediate_size": width}
    tensors, layer = write_noise(tmp_path / "fused", config)
    prefix = "model.layers.0.mlp.experts."
    gates, ups = np.split(tensors.pop(prefix + "gate_up_proj"), 2, axis=1)
    experts = list(zip(gates, ups, tensors.pop(prefix + "down_proj"), strict=True))
    for index, parts in enumerate(experts):
        names = [f"{prefix}{index}.{part}_proj.weight" for part in ["gate", "up", "down"]]
        tensors.update(zip(names, parts, strict=True))
    tiny.write_folder(tmp_path / "apart", config, tensors, "float32")
    router = np.vstack([layer["mlp.gate.weight"], layer["mlp.shared_expert_gate.weight"]])
    for folder, rank in itertools.product(["apart", "fused"], [1, 2, 3]):
        group, part = divmod(rank, ranks_for_each)
        held = experts[group * count * ranks_for_each // 4 : (group + 1) * count * ranks_for_each // 4]
        _, matrix = load(tmp_path / folder, rank, 4)
        gate_up = [padded_rows(half, part, padded) for gate, up, _ in held for half in (gate, up)]
        np.testing.assert_array_equal(matrix("experts_gate_up"), np.vstack(gate_up))
        down = [padded_rows(down.T, part, padded).T for _, _, down in held]
        np.testing.assert_array_equal(matrix("experts_down"), np.vstack(down))
        np.testing.assert_array_equal(matrix("router"), padded_rows(router, 0, 16))


def test_ranks_that_outnumber_the_recurrent_key_heads_share_them(tmp_path):
    _, layer = write_noise(tmp_path, tiny_kinds.HYBRID_EXPERTS | {"linear_num_key_heads": 2})
    queries, keys, values = np.split(layer["linear_attn.in_proj_qkv.weight"], [256, 512])
    gates, b, a = (layer[f"linear_attn.in_proj_{part}.weight"] for part in "zba")
    for rank in range(4):
        _, matrix = load(tmp_path, rank, 4)
        channels = [padded_rows(part, rank // 2, 128) for part in (queries, keys)]
        channels += [padded_rows(part, rank, 256) for part in (values, gates)]
        np.testing.assert_array_equal(matrix("channels"), np.vstack(channels))
        rates = np.vstack([padded_rows(part, rank, 2) for part in (b, a)])
        np.testing.assert_array_equal(matrix("rates"), padded_rows(rates, 0, 16))


def test_the_biases_of_gates_follow_the_values_as_their_weights_do(tmp_path):
    _, layer = write_noise(tmp_path, tiny_kinds.KINDS["yarn_partial"] | {"attention_bias": True})
    biases = {part: layer[f"self_attn.{part}_proj.bias"] for part in "qkv"}
    heads = biases["q"].reshape(4, 2, 256)[2:]
    expected = np.concatenate([*heads[:, 0], biases["k"][256:], biases["v"][256:], *heads[:, 1]])
    np.testing.assert_array_equal(load(tmp_path, 1, 2)[1]("qkv_bias")[0], expected)


# ---- Quantised matrices

GPTQ = tiny_quantised.GPTQ | {"sym": False}
FORMATS = {
    "awq": tiny_quantised.AWQ,
    "gptq": GPTQ,
    "gptq_v2": GPTQ | {"checkpoint_format": "gptq_v2"},
    "gptq_rows": GPTQ | {"group_size": -1, "desc_act": True},
    "compressed": tiny_quantised.compressed_int4(128),
    "compressed_asymmetric": tiny_quantised.compressed_int4(128, symmetric=False),
    "fp8_blocks": tiny_quantised.FP8_BLOCKS,
    "fp8_rows": tiny_quantised.compressed(type="float", num_bits=8, strategy="channel"),
    "fp8_whole": tiny_quantised.compressed(type="float", num_bits=8, strategy="tensor"),
    "fbgemm": {"quant_method": "fbgemm_fp8"},
}
ORDERED = {
    "gptq_ordered": GPTQ | {"desc_act": True},
    "compressed_ordered": tiny_quantised.compressed_int4(128, symmetric=False, actorder="group"),
}


def quantise(form, name, rows, columns):
    """Any elements and zero points: the tensors by their names' last words, and what they stand for."""
    settings, generator = (FORMATS | ORDERED)[form], np.random.default_rng(list(name.encode()))
    blocks = {"fp8_blocks": (128, 128), "fp8_whole": (rows, columns)}
    high, wide = blocks.get(form, (1, columns if form in ("fp8_rows", "fbgemm", "gptq_rows") else 128))
    grid = (-(-rows // high), -(-columns // wide))
    scales = (generator.integers(1, 256, grid) / 4096).astype("<f4")
    order = tiny_quantised.seeded_order(name, columns, wide) if form in ORDERED else None

    def spread(values):
        return values.repeat(high, axis=0)[:rows, tiny_quantised.groups_of(order, columns, wide)]

    if "fp8" in form or form == "fbgemm":
        codes = generator.choice(
            np.setdiff1d(np.arange(256, dtype="u1"), [127, 255]).astype("u1"), (rows, columns)
        )
        word = "weight_scale_inv" if form == "fp8_blocks" else "weight_scale"
        parts = {
            "weight": tiny.Typed("F8_E4M3", codes),
            word: scales.reshape(()) if form == "fp8_whole" else scales,
        }
        return parts, fp8_values(codes) * spread(scales)

    codes = generator.integers(0, 16, (rows, columns), "u1")
    zeros = np.full(grid, 8, "u1") if form == "compressed" else generator.integers(0, 16, grid, "u1")
    # The packer takes one off each of GPTQ's zero points.
    given = zeros + 1 if form == "gptq_v2" else (zeros + 15) % 16 + 1 if "gptq" in form else zeros
    matrix = tiny_quantised.Matrix(codes, scales, given, order)
    parts = tiny_quantised.pack(settings | {"group_size": wide}, matrix)
    return parts, (codes.astype("<f4") - spread(zeros)) * spread(scales)


def write_quantised(folder, form, kind="awq", chosen=r"_proj\.weight", damage=None, **changes):
    """One layer of a kind, with the chosen matrices quantised. Returns its matrices by module."""
    config = tiny_kinds.KINDS[kind] | {"num_hidden_layers": 1} | changes
    config |= {"quantization_config": (FORMATS | ORDERED)[form]}
    return write_packed(folder, config, chosen, lambda key, shape: quantise(form, key, *shape), damage)


@pytest.mark.parametrize("form", FORMATS)
def test_each_format_keeps_its_values_where_ranks_cut_its_groups(tmp_path, form):
    values = write_quantised(tmp_path, form, intermediate_size=328)  # it ends in part of a group
    for rank, ranks, width, group in [(0, 1, 352, 32), (1, 2, 192, 64), (3, 4, 96, 32)]:
        report, matrix = load(tmp_path, rank, ranks)
        gate_up = [padded_rows(values[f"mlp.{part}_proj"], rank, width) for part in ["gate", "up"]]
        np.testing.assert_array_equal(matrix("gate_up"), np.vstack(gate_up))
        down = values["mlp.down_proj"][:, rank * width : (rank + 1) * width]
        np.testing.assert_array_equal(matrix("down")[:, : down.shape[1]], down)
        assert np.isfinite(matrix("down")).all()  # its padding meets only zeroes
        by_rows = form in ("gptq_rows", "fp8_rows", "fp8_whole", "fbgemm")
        assert report["weights"]["down"][4] == (width if by_rows else group)


@pytest.mark.parametrize("form", ["awq", "gptq"])
def test_a_packed_matrix_that_several_readers_share_arrives_whole(tmp_path, form):
    values = write_quantised(tmp_path, form, chosen=r"down_proj", intermediate_size=9216)
    np.testing.assert_array_equal(load(tmp_path)[1]("down"), values["mlp.down_proj"])


@pytest.mark.parametrize("form", ["awq", "gptq", "compressed_asymmetric", "fp8_blocks", *ORDERED])
def test_routers_and_partly_quantised_stacks_are_multiplied_out(tmp_path, form):
    changes = {"num_experts": 8, "vocab_size": 296, "head_dim": 20}  # the ranks cut words of o_proj
    values = write_quantised(
        tmp_path, form, "awq_experts", r"(mlp\.gate|lm_head|[ko]_proj)\.weight", **changes
    )
    report, matrix = load(tmp_path, 1, 4)
    assert (report["weights"]["head"][3] == "f32") == (form in ORDERED)
    np.testing.assert_array_equal(matrix("router"), padded_rows(values["mlp.gate"], 0, 16))
    np.testing.assert_array_equal(matrix("head"), padded_rows(values["lm_head"], 1, 128))
    heads = [padded_rows(values[f"self_attn.{part}_proj"], part == "q", 20) for part in "qkv"]
    np.testing.assert_array_equal(matrix("qkv"), np.vstack(heads))
    np.testing.assert_array_equal(matrix("output"), values["self_attn.o_proj"][:, 20:40])


def test_fused_experts_take_their_block_scales_from_one_tensor(tmp_path):
    def fuse(tensors, _):
        def stack(word, *parts):
            found = [tensors[f"{prefix}{i}.{part}_proj.{word}"] for i in range(6) for part in parts]
            stacked = np.stack([getattr(tensor, "values", tensor) for tensor in found])
            return stacked.reshape(6, -1, stacked.shape[-1])

        prefix = "model.layers.0.mlp.experts."
        for name, parts in [("gate_up_proj", ["gate", "up"]), ("down_proj", ["down"])]:
            tensors[prefix + name] = tiny.Typed("F8_E4M3", stack("weight", *parts))
            tensors[f"{prefix}{name}_scale_inv"] = stack("weight_scale_inv", *parts)
        for name in [name for name in tensors if re.search(r"experts\.\d", name)]:
            del tensors[name]

    write_quantised(tmp_path / "apart", "fp8_blocks", "fp8_experts")
    write_quantised(tmp_path / "fused", "fp8_blocks", "fp8_experts", damage=fuse)
    apart, fused = (load(tmp_path / folder, 3, 4)[1] for folder in ["apart", "fused"])
    for weight in ["experts_gate_up", "experts_down"]:
        np.testing.assert_array_equal(fused(weight), apart(weight))


@pytest.mark.parametrize("form", ["awq", "gptq", "compressed", "fp8_blocks"])
def test_a_rank_reads_only_its_slice_of_quantised_experts(tmp_path, form):
    write_quantised(tmp_path, form, "awq_experts", r"experts\.\d", moe_intermediate_size=512, vocab_size=256)
    alone, one_of_two = (load(tmp_path, 0, ranks)[0]["read_bytes"] for ranks in (1, 2))
    if alone < 0:
        pytest.skip("this kernel does not count a process's reads")
    assert one_of_two < 0.51 * alone < 0.51 * (tmp_path / "model.safetensors").stat().st_size


DOWN = "model.layers.0.mlp.down_proj."


def without(word):
    return lambda tensors, _: tensors.pop(DOWN + word)


def replaced(word, tensor):
    return lambda tensors, _: tensors.update({DOWN + word: tensor})


def ordered_as(groups):
    return replaced("g_idx", tiny.Typed("I32", np.array(groups, "<i4")))


def described_as(settings):
    return lambda _, config: config.update(quantization_config=settings)


@pytest.mark.parametrize(
    ("form", "damage", "cause"),
    [
        ("awq", without("qzeros"), f"has no tensor {DOWN}qzeros"),
        ("compressed_asymmetric", without("weight_zero_point"), f"has no tensor {DOWN}weight_zero_point"),
        ("fp8_blocks", without("weight_scale_inv"), f"has no tensor {DOWN}weight_scale_inv"),
        ("fp8_blocks", replaced("weight_scale_inv", np.ones((3, 2))), "implies 2 by 3"),
        ("fp8_rows", replaced("weight_scale", np.ones((0, 1))), "implies 256 by 1"),
        ("awq", replaced("qweight", np.ones((384, 32))), "qweight is F32, but config.json implies I32"),
        ("gptq", ordered_as([0, 1, 2] * 128), "in activation order, but config.json does not"),
        ("gptq_ordered", ordered_as([0, 1, 3] * 128), "column 2 in group 3, which does not exist"),
        ("gptq_ordered", ordered_as([-1] * 384), "column 0 in group -1, which does not exist"),
        ("gptq_ordered", ordered_as([0, 1] * 192), "column 256 in group 0, which is full"),
        ("gptq_ordered", ordered_as([0, 1, 2]), "implies 1 by 384"),
        ("compressed_ordered", without("weight_g_idx"), f"has no tensor {DOWN}weight_g_idx"),
        ("gptq", described_as(GPTQ | {"group_size": 64}), "scales is 2 by 256"),
        ("gptq", described_as(FORMATS["awq"]), "qweight is 32 by 256"),
        ("gptq", described_as(None), "no quantization_config"),
        ("compressed", described_as(GPTQ), "no quantization_config for that packing"),
        ("fp8_blocks", described_as(None), "is F8_E4M3"),
    ],
)
def test_quantised_tensors_that_do_not_fit_are_named(tmp_path, form, damage, cause):
    write_quantised(tmp_path, form, damage=damage)
    assert cause in refusal(tmp_path)


# ---- Activation order


def as_stored(folder, rank, ranks, weight):
    """The report, and the matrix with its order undone. Each column must be there once."""
    report, matrix = load(folder, rank, ranks)
    rows, width = matrix(weight).shape
    assert width <= report["reordered"]
    assert np.isfinite(matrix(weight)).all()
    order = np.fromfile(folder / "block", "<i4", width, offset=report["orders"][weight])
    places = np.argsort(order)[np.count_nonzero(order < 0) :]
    np.testing.assert_array_equal(order[places], np.arange(len(places)))
    return report, matrix(weight)[:, places]


@pytest.mark.parametrize("form", ORDERED)
def test_each_rank_sorts_its_columns_by_group(tmp_path, form):
    values = write_quantised(tmp_path, form, intermediate_size=328)  # it ends in part of a group
    for rank, ranks, width in [(0, 1, 352), (1, 2, 192), (3, 4, 96)]:
        report, gate_up = as_stored(tmp_path, rank, ranks, "gate_up")
        expected = [padded_rows(values[f"mlp.{part}_proj"], rank, width) for part in ["gate", "up"]]
        np.testing.assert_array_equal(gate_up, np.vstack(expected))
        assert report["weights"]["gate_up"][2:5] == [256, "int4", 128]  # whole rows need no padding
        down = values["mlp.down_proj"][:, rank * width : (rank + 1) * width]
        np.testing.assert_array_equal(as_stored(tmp_path, rank, ranks, "down")[1], down)


def test_a_rank_may_have_none_of_the_columns_in_activation_order(tmp_path):
    write_quantised(tmp_path, "gptq_ordered", intermediate_size=160)
    assert not load(tmp_path, 3, 4)[1]("down").any()


def test_an_ordered_matrix_that_several_readers_share_arrives_whole(tmp_path):
    values = write_quantised(tmp_path, "gptq_ordered", chosen=r"down_proj", intermediate_size=9216)
    np.testing.assert_array_equal(as_stored(tmp_path, 0, 1, "down")[1], values["mlp.down_proj"])


def test_a_stack_whose_orders_differ_is_multiplied_out(tmp_path):
    def borrow_the_output(tensors, _):
        for name in [name for name in tensors if "o_proj" in name]:
            tensors[name.replace("o_proj", "q_proj")] = tensors[name]

    values = write_quantised(tmp_path, "gptq_ordered", damage=borrow_the_output)
    report, matrix = load(tmp_path)
    assert set(report["orders"]) == {"output", "gate_up", "down"}
    np.testing.assert_array_equal(
        matrix("qkv"), np.vstack([values[f"self_attn.{part}_proj"] for part in "okv"])
    )


def test_an_order_that_moves_nothing_costs_nothing(tmp_path):
    write_quantised(tmp_path / "plain", "gptq", "awq_experts")
    write_quantised(tmp_path / "said", "gptq", "awq_experts", damage=described_as(ORDERED["gptq_ordered"]))
    assert not load(tmp_path / "plain", 1, 2)[0]["orders"] and not load(tmp_path / "said", 1, 2)[0]["orders"]
    assert (tmp_path / "said" / "block").read_bytes() == (tmp_path / "plain" / "block").read_bytes()


def test_activation_order_in_experts_is_refused_by_name(tmp_path):
    write_quantised(tmp_path, "gptq_ordered", "awq_experts")
    assert "activation order (desc_act, actorder) is not supported in experts" in refusal(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert "not supported in experts" in run(tmp_path, 0, 1, "bf16").stderr


# ---- Plans


def test_a_configuration_alone_foresees_the_padding_of_activation_order(tmp_path):
    write_quantised(tmp_path, "gptq_ordered", chosen=r"down_proj", intermediate_size=9216)
    width = plan(tmp_path, 1, 4)["weights"]["down"][2]
    (tmp_path / "model.safetensors").unlink()
    assert plan(tmp_path, 1, 4)["weights"]["down"][2] == pytest.approx(width, rel=0.1)
    assert width > 1.3 * 9216 / 4


@pytest.mark.parametrize("name", tiny_kinds.KINDS)
def test_a_configuration_alone_gives_the_plan_that_its_weights_give(tmp_path, name):
    rank, ranks = (0, 1) if "ordered" in name else (1, 2)  # with more ranks, padding depends on the order
    with_weights = plan(tiny_kinds.write(tmp_path, name), rank, ranks)
    for file in tmp_path.glob("model*"):
        file.unlink()
    assert plan(tmp_path, rank, ranks) == with_weights


def test_only_layers_that_attend_have_pages_and_only_the_others_have_states(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny_kinds.KINDS["qwen3_5"]))
    report = plan(tmp_path, 0, 2)
    assert report["page"] == 1 * (2 * 16 * 256) * 4
    state = 2 * (6 * 128 * 128 + 3 * (2 + 2 + 6) * 128) * 4
    assert report["block"] % report["page"] == 0 and state <= report["block"] < state + report["page"]
