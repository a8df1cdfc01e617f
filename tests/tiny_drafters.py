"""Tiny seeded models with drafters: an MTP head, a DFlash folder or an assistant. Needs only numpy."""

import json

import checkpoint_layout
import drafter_layout
import tiny
import tiny_families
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
TARGETS["large_head"] = TARGETS["hybrid"] | {"vocab_size": 8192, "intermediate_size": 4608}
# It has two layers of each kind, and a hidden size whose root is not a bf16 number.
GEMMA = tiny_families.GEMMA | tiny_families.KEYS_AS_VALUES | {"global_head_dim": 128, "num_hidden_layers": 4}
TARGETS["gemma"] = GEMMA | {
    "architectures": ["Gemma4ForCausalLM"],
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "tie_word_embeddings": False,
}
TARGETS["tied_gemma"] = TARGETS["gemma"] | {"tie_word_embeddings": True}

ASSISTANT = {
    "architectures": ["Gemma4AssistantForCausalLM"],
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": 128,
    "text_config": GEMMA
    | {
        "hidden_size": 96,
        "intermediate_size": 160,
        "num_attention_heads": 8,
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "vocab_size_per_layer_input": 0,
        "rms_norm_eps": 1e-3,
    },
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
    "assistant": ASSISTANT,
    "untied_assistant": ASSISTANT
    | {
        "architectures": ["Gemma4UnifiedAssistantForCausalLM"],
        "model_type": "gemma4_unified_assistant",
        "tie_word_embeddings": False,
        "text_config": ASSISTANT["text_config"] | {"model_type": "gemma4_unified_text"},
    },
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
DRAFTERS["narrow_assistant"] = DRAFTERS["untied_assistant"]  # see narrowed()


def _seeded(config, shapes, salt=""):
    return {name: tiny_kinds.values(config, salt + name, shape) for name, shape in shapes.items()}


def target_weights(name):
    """A hybrid has its head."""
    config = TARGETS[name]
    shapes = {key: shape for shard in checkpoint_layout.shards(config) for key, shape in shard.items()}
    return _seeded(config, shapes | (drafter_layout.mtp(config) if "mtp_num_hidden_layers" in config else {}))


def narrowed(tensors):
    """The model then writes little but a and b, so that a drafter with seeded weights is often right."""
    head = tensors["lm_head.weight"] / 8
    head[ord("a")] *= 32
    head[ord("b")] = -head[ord("a")]
    return tensors | {"lm_head.weight": head}


def write_target(folder, name, tensors=None):
    return tiny.write_folder(folder, TARGETS[name], tensors or target_weights(name), "bfloat16")


def drafter_weights(name):
    layout = drafter_layout.assistant if "assistant" in name else drafter_layout.dflash
    tensors = _seeded(DRAFTERS[name], layout(DRAFTERS[name]), name)
    for key in tensors:  # so that the convolutions pass their inputs on, and the selector has a say
        if key.endswith(("base_kernel", "codebook")):
            tensors[key] = tensors[key] * 3 + key.endswith("base_kernel") / 2
    return narrowed(tensors) if name.startswith("narrow") else tensors


def write_drafter(folder, name, tensors=None, **changes):
    """Keywords replace keys of config.json."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(DRAFTERS[name] | changes))
    tiny.write_weights(folder, tensors or drafter_weights(name), "bfloat16")
    return folder
