"""Tiny seeded models with drafters: an MTP head, or a DFlash folder. Needs only numpy."""

import json
import math

import tiny
import tiny_kinds

HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "tie_word_embeddings": False,
    "architectures": ["Qwen3_5ForCausalLM"],
}
TARGETS = {
    "dense": tiny_kinds.QWEN3 | {"num_hidden_layers": 4, "head_dim": 32, "tie_word_embeddings": False},
    "hybrid": tiny_kinds.HYBRID | HYBRID | {"intermediate_size": 256},
    "experts": tiny_kinds.HYBRID_EXPERTS | HYBRID | {"architectures": ["Qwen3_5MoeForCausalLM"]},
}
TARGETS["windows"] = TARGETS["dense"] | {
    "use_sliding_window": True,
    "sliding_window": 24,
    "max_window_layers": 2,
}

DFLASH = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 320,
    "num_target_layers": 4,
    "rms_norm_eps": 1e-3,
    "rope_theta": 50000,
    "block_size": 16,
    "dflash_config": {"mask_token_id": 300, "target_layer_ids": [0, 2]},
}
WINDOW = {"use_sliding_window": True, "sliding_window": 20}
DRAFTERS = {
    "dflash": DFLASH,
    # Its first layer is causal, since it has a window and no key says otherwise.
    "dflash_mixed": DFLASH
    | WINDOW
    | {"layer_types": ["sliding_attention", "full_attention"], "block_size": 6},
    "dflash2": {key: value for key, value in DFLASH.items() if key != "block_size"}
    | WINDOW
    | {
        "architectures": ["DFlash2DraftModel"],
        "layer_types": ["sliding_attention"] * 2,
        "is_causal": False,
        "dflash_config": {
            "block_size": 8,
            "mask_token_id": 300,
            "target_layer_ids": [0, 1, 2],
            "conv_kernel_size": 2,
            "conv_group_size": 16,
            "selector_rank": 24,
            "selector_top_k": 16,
        },
    },
}


def _seeded(config, shapes, salt=""):
    return {name: tiny_kinds.values(config, salt + name, shape) for name, shape in shapes.items()}


def _shapes(config):
    return {
        name: shape for shard in tiny_kinds.checkpoint_layout.shards(config) for name, shape in shard.items()
    }


def target_weights(name):
    """A hybrid has its head."""
    config = TARGETS[name]
    shapes, hidden, attends = _shapes(config), config["hidden_size"], "model.layers.1."
    if "mtp_num_hidden_layers" in config:
        shapes |= {key.replace(attends, "mtp.layers.0."): shapes[key] for key in shapes if attends in key}
        shapes |= {
            f"mtp.{norm}.weight": (hidden,)
            for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
        }
        shapes["mtp.fc.weight"] = (hidden, 2 * hidden)
    return _seeded(config, shapes)


def narrowed(tensors):
    """The model then writes little but a and b, so that a drafter with seeded weights is often right."""
    head = tensors["lm_head.weight"] / 8
    head[ord("a")] *= 32
    head[ord("b")] = -head[ord("a")]
    return tensors | {"lm_head.weight": head}


def write_target(folder, name, tensors=None):
    return tiny.write_folder(folder, TARGETS[name], tensors or target_weights(name), "bfloat16")


def drafter_weights(name):
    config = DRAFTERS[name]
    own, hidden = config["dflash_config"], config["hidden_size"]
    plain = _shapes(config | {"tie_word_embeddings": True})
    shapes = {key.removeprefix("model."): shape for key, shape in plain.items() if "embed_tokens" not in key}
    shapes |= {"fc.weight": (hidden, hidden * len(own["target_layer_ids"])), "hidden_norm.weight": (hidden,)}
    tensors = _seeded(config, shapes, name)
    if "selector_rank" not in own:
        return tensors

    taps, rank = own["conv_kernel_size"], own["selector_rank"]
    for layer in range(config["num_hidden_layers"]):
        for half in (f"layers.{layer}.attention_conv", f"layers.{layer}.mlp_conv"):
            tensors[f"{half}.base_kernel"] = 0.5 + tiny.noise(half, 2, taps, hidden) / 4
            varying = tiny.noise(f"{half}.varying", 2 * taps * hidden // own["conv_group_size"], hidden)
            tensors[f"{half}.kernel_projection.weight"] = varying / (4 * math.sqrt(hidden))
    tensors["candidate_selector.hidden_projection.weight"] = tiny.noise("context", rank, hidden) / math.sqrt(
        hidden
    )
    for book in ("predecessor_codebook", "successor_codebook"):
        tensors[f"candidate_selector.{book}"] = tiny.noise(book, config["vocab_size"], rank) / 2
    return tensors


def write_drafter(folder, name, tensors=None, **changes):
    """Keywords replace keys of config.json."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(DRAFTERS[name] | changes))
    tiny.write_weights(folder, tensors or drafter_weights(name), "bfloat16")
    return folder
