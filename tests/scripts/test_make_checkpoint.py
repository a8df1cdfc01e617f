"""The benchmark's checkpoints have the published models' tensors, and its limits count the right bytes."""

import math

import pytest
import safetensors

import checkpoint_layout
import make_checkpoint
import tiny_kinds
from make_checkpoint import SHAPES


def headers(folder):
    found = {}
    for path in folder.glob("*.safetensors"):
        with safetensors.safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            found |= {name: (part.get_dtype(), part.get_shape()) for name, part in slices.items()}
    return found


@pytest.mark.parametrize(
    "name",
    [
        "fp8_experts",
        "fp8_channels",
        "awq",
        "gptq",
        "compressed",
        "modelopt_experts",
        "modelopt_hybrid",
        "gpt_oss_mxfp4",
    ],
)
def test_headers_are_those_that_the_formats_library_writes(tmp_path, name):
    sparse = make_checkpoint.write_headers(tmp_path / "sparse", tiny_kinds.KINDS[name])
    assert headers(sparse) == headers(tiny_kinds.write(tmp_path / "packed", name))


def test_headers_are_not_taken_for_weights(tmp_path):
    small = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 300}
    make_checkpoint.write_headers(tmp_path, SHAPES["llama-3.2-1b"] | small)
    with pytest.raises(SystemExit, match="holds another model"):
        make_checkpoint.write(tmp_path, "llama-3.2-1b", **small)


@pytest.mark.parametrize(
    ("shape", "billions"),
    [
        ("llama-3.1-8b", 8.0),
        ("qwen3-30b-a3b", 30.5),
        ("qwen3.5-27b", 26.9),
        ("gemma-4-31b", 30.7),
        ("gemma-4-26b-a4b", 25.2),
        ("gpt-oss-120b", 116.8),
    ],
)
def test_each_shape_has_as_many_weights_as_its_name_says(shape, billions):
    sizes = (size for shard in checkpoint_layout.shards(SHAPES[shape]) for size in shard.values())
    assert round(sum(map(math.prod, sizes)) / 1e9, 1) == billions


def test_a_step_reads_the_chosen_experts_alone():
    config, expert = SHAPES["qwen3-30b-a3b"], 48 * 3 * 768 * 2048 * 2
    one, crowd = (checkpoint_layout.step_bytes(config, streams) for streams in (1, 10000))
    assert crowd - one == pytest.approx((128 - 8) * expert)


def test_a_step_reads_each_streams_states_and_the_cache_of_the_layers_that_attend():
    def step_bytes(streams):
        return checkpoint_layout.step_bytes(SHAPES["qwen3.5-27b"], streams, context=1000)

    assert step_bytes(3) - step_bytes(2) == 48 * 48 * 128 * 128 * 4 + 16 * 1000 * 2 * 4 * 256 * 2


def test_a_step_reads_only_the_window_of_a_layer_that_has_one():
    one, two = (checkpoint_layout.step_bytes(SHAPES["gemma-4-31b"], n, context=32000) for n in (1, 2))
    assert two - one == 1024 * (800 << 10) + 32000 * (80 << 10)


def test_a_step_reads_half_as_much_of_an_fp8_cache():
    wide, narrow = (checkpoint_layout.step_bytes(SHAPES["llama-3.1-8b"], 8, 1000, bits) for bits in (16, 8))
    assert wide - narrow == 8 * 1000 * (64 << 10)


def test_a_step_reads_quantised_weights_as_they_are_stored():
    matrices = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    plain, fp8, awq = (
        checkpoint_layout.step_bytes(SHAPES[f"llama-3.1-8b{end}"]) for end in ("", "-fp8", "-awq")
    )
    assert plain - fp8 == matrices * (2 - 1 - 4 / 128**2)
    assert plain - awq == matrices * (2 - 0.5 - 2.5 / 128)
