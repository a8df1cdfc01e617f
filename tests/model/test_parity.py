"""The daemon's log-probabilities are those of transformers, and do not depend on how work is scheduled."""

import concurrent.futures

import pytest

import harness
import parity
import tiny


def serve(tmp_path, model, ranks=1, **settings):
    settings = {"devices": ["cpu"] * ranks, "cpu_threads": max(ranks, 2)} | settings
    return harness.Daemon(tmp_path / "daemon", model, **settings)


def assert_agrees(daemon, name):
    error, same_text = parity.compare(daemon, name)
    print(f"largest error: {error:.1e}")
    assert error < parity.TOLERANCE
    assert same_text


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_each_family_agrees_with_transformers(tmp_path, name, ranks):
    with serve(tmp_path, tiny.write(tmp_path / "model", name), ranks) as daemon:
        assert_agrees(daemon, name)


@pytest.mark.parametrize("name", ["llama3", "llama2", "mistral"])  # one of each stored type
def test_the_portable_kernels_agree_with_transformers(tmp_path, name):
    portable = {"TPD_CPU_KERNELS": "portable"}
    with serve(tmp_path, tiny.write(tmp_path / "model", name), environment=portable) as daemon:
        assert "portable kernels" in daemon.log()
        assert_agrees(daemon, name)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_trained_model_agrees_with_transformers(tmp_path, trained_model, ranks):
    with serve(tmp_path, trained_model, ranks) as daemon:
        assert_agrees(daemon, parity.TRAINED)


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("llama3", {"rope_theta": 490000.0}),
        ("llama3", {"rope_scaling": None}),
        ("llama2", {"attention_bias": False}),
        ("mistral", {"sliding_window": 25}),
    ],
    ids=["RoPE base", "RoPE scaling", "biases", "window"],
)
def test_a_small_mistake_is_far_outside_the_tolerance(tmp_path, name, mistake):
    with serve(tmp_path, tiny.write(tmp_path / "model", name, **mistake)) as daemon:
        error = parity.largest_error(daemon, name)
    print(f"largest error: {error:.1e}")
    assert error > 100 * parity.TOLERANCE


def test_one_dropped_bias_is_far_outside_the_tolerance(tmp_path):
    family, model = tiny.FAMILIES["qwen2"], tiny.write(tmp_path / "model", "qwen2")
    tensors = tiny.weights(family.config)
    tensors["model.layers.2.self_attn.k_proj.bias"] *= 0
    tiny.write_weights(model, tensors, family.dtype, family.shards)
    with serve(tmp_path, model) as daemon:
        error = parity.largest_error(daemon, "qwen2")
    print(f"largest error: {error:.1e}")
    assert error > 100 * parity.TOLERANCE


def answers(daemon, clients):
    """Six requests, greedy and seeded, from that many clients at once."""
    prompt = parity.reference("qwen2")["prompt"]

    def ask(index):
        sampling = {"temperature": 0.9, "top_p": 0.95, "seed": index} if index % 2 else {}
        return parity.complete(daemon, prompt[index : 3 + 14 * index], 120, logprobs=2, **sampling)

    with concurrent.futures.ThreadPoolExecutor(clients) as executor:
        return list(executor.map(ask, range(6)))


@pytest.mark.parametrize("ranks", [1, 2])
def test_results_are_identical_however_the_work_is_scheduled(tmp_path, ranks):
    model = tiny.write(tmp_path / "model", "qwen2")
    with serve(tmp_path, model, ranks, cpu_threads=ranks) as daemon:
        alone = answers(daemon, clients=1)
        assert answers(daemon, clients=6) == alone
    with serve(tmp_path, model, ranks, cpu_threads=3 * ranks, max_step_tokens=19) as daemon:
        assert answers(daemon, clients=6) == alone
    with serve(tmp_path, model, ranks, kv_cache_tokens=256, max_context=256) as daemon:
        # On a busy machine the requests may miss each other, so they are repeated until they have collided.
        def collide():
            assert answers(daemon, clients=6) == alone
            return daemon.get("/status")["load"]["preemptions"] > 0

        harness.wait_for(collide, "a preemption")
