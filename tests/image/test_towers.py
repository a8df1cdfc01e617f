"""Models that see, against transformers; and the same bits for an answer about images, however it runs."""

import concurrent.futures
import functools

import pytest

import drafting
import parity
import pictures
import tiny
import tiny_towers
from harness import Daemon
from tiny_towers import answer

FAMILIES = list(tiny_towers.CONFIGS)
SETTINGS = {"cpu_threads": 1, "max_sequences": 8}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda name: tiny_towers.write(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("name", FAMILIES)
def test_two_images_agree_with_transformers(tmp_path, models, name, ranks):
    with Daemon(tmp_path, models(name), devices=["cpu"] * ranks, **SETTINGS) as daemon:
        errors, is_same = tiny_towers.errors(
            daemon, parity.reference(f"{name}_sees"), [tiny_towers.question()]
        )
    print(f"largest error: {max(errors):.1e}")
    assert is_same and max(errors) < parity.TOLERANCE


def about(*seeds):
    files = [pictures.png(pictures.pattern(40, 30, seed)) for seed in seeds]
    return [pictures.user("What has changed here?", *files, "Be brief, and name each colour.")]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_bits_depend_on_the_pixels_and_on_nothing_else(tmp_path, models, name):
    chats = [about(1), about(2), about(1, 2), about(1), [{"role": "user", "content": "No picture."}]]
    with Daemon(tmp_path / "alone", models(name), prefix_cache=False, **SETTINGS) as daemon:
        expected = [answer(daemon, chat, 6)[:2] for chat in chats]
    assert expected[0] != expected[1]

    # Steps that end inside images where they may, and too small a cache for all.
    crowded = {"max_step_tokens": 72 if name == "gemma4" else 23, "kv_cache_tokens": 480}
    with Daemon(tmp_path / "crowded", models(name), **SETTINGS, **crowded) as daemon:
        with concurrent.futures.ThreadPoolExecutor(len(chats)) as pool:
            assert list(pool.map(lambda chat: answer(daemon, chat, 6)[:2], chats)) == expected
        assert [answer(daemon, chat, 6)[:2] for chat in chats] == expected


def test_drafts_after_images_change_no_bit(tmp_path):
    tensors = tiny_towers.weights("qwen3_5")
    attends = "model.language_model.layers.1."
    tensors |= {key.replace(attends, "mtp.layers.0."): tensors[key] for key in tensors if attends in key}
    tensors |= {f"mtp.pre_fc_norm_{part}.weight": tiny.noise(part, 128) for part in ["hidden", "embedding"]}
    model, answers = tiny_towers.write(tmp_path / "model", "qwen3_5", tensors), []
    for method in ["off", "lookup", "mtp"]:
        with Daemon(
            tmp_path, model, environment=drafting.ALWAYS, speculation={"method": method}, **SETTINGS
        ) as daemon:
            answers.append(answer(daemon, about(1, 2), 30, logit_bias={ord("a"): 100, ord("b"): 100}))
            assert (daemon.metric(drafting.DRAFTED) > 0) == (method != "off")
            assert method != "lookup" or daemon.metric(drafting.ACCEPTED) > 0
    assert answers[0] == answers[1] == answers[2]
