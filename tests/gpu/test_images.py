"""Images on the GPU, against what transformers recorded. No PyTorch; errors count as in test_kinds.py."""

import pytest

import parity
import tiny_towers
from harness import Daemon

SMALL = {"images": True, "max_sequences": 8, "kv_cache_tokens": 768, "max_context": 512}


@pytest.mark.parametrize("gpu_settings", ["one-rank", "portable", "two-ranks"], indirect=True)
@pytest.mark.parametrize("name", tiny_towers.CONFIGS)
def test_two_images_agree_with_transformers_in_steps_of_any_size(tmp_path, name, gpu_settings):
    model, expected = tiny_towers.write(tmp_path / "model", name), parity.reference(f"{name}_sees")
    chat, answers = [tiny_towers.question()], []
    for tokens in [256, 72]:
        with Daemon(tmp_path / str(tokens), model, max_step_tokens=tokens, **SMALL, **gpu_settings) as daemon:
            errors, _ = tiny_towers.errors(daemon, expected, chat)
            answers.append(tiny_towers.answer(daemon, chat)[:2])
    ours, theirs = parity.summary(errors, False), expected["yardstick"]
    print(f"error of tpd: {ours}; of the yardstick: {theirs}")
    assert ours["mean"] <= 1.25 * theirs["mean"] and ours["largest"] <= 2 * theirs["largest"]
    assert answers[0] == answers[1]
