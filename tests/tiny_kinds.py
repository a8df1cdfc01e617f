"""Tiny seeded checkpoints of the other families, with YaRN or with quantised weights. Needs only numpy.

    PYTHONPATH=tests:scripts python tests/tiny_kinds.py NAME FOLDER

The names and shapes come from scripts/checkpoint_layout.py, so recording a reference also checks the
benchmark's checkpoints against transformers.
"""

import math
import sys

import numpy as np

import checkpoint_layout
import tiny
import tiny_families
import tiny_quantised

QWEN3 = tiny.FAMILIES["qwen3"].config | {"head_dim": 64, "sliding_window": None}
EXPERTS = QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "tie_word_embeddings": False,
    "moe_intermediate_size": 256,
    "num_experts_per_tok": 3,
}
PARTIAL_ROPE = {
    "rope_type": "default",
    "rope_theta": 10000000,
    "partial_rotary_factor": 0.25,
    "mrope_interleaved": True,
    "mrope_section": [11, 11, 10],
}
HYBRID = {
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "hidden_size": 128,
    "vocab_size": 320,
    "eos_token_id": tiny.END_OF_TURN,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "attn_output_gate": True,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope_parameters": PARTIAL_ROPE,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
}
HYBRID_EXPERTS = HYBRID | {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 256,
}


def _nested(class_name, text, **outer):
    """As Qwen3.5 is published: the text model is one part of a model that also sees."""
    model_type = text["model_type"].removesuffix("_text")
    return {
        "architectures": [f"{class_name}ForConditionalGeneration"],
        "model_type": model_type,
        "text_config": text,
        "vision_config": {"model_type": model_type, "depth": 1, "hidden_size": 32, "num_heads": 2},
        "tie_word_embeddings": False,
    } | outer


KINDS = {
    "qwen3_moe": EXPERTS
    | {"num_hidden_layers": 3, "mlp_only_layers": [1], "num_experts": 8, "norm_topk_prob": True},
    # With the key that transformers 5 writes for the count. Only its second layer has experts.
    "qwen3_moe_fused": EXPERTS
    | {
        "num_hidden_layers": 3,
        "decoder_sparse_step": 2,
        "num_local_experts": 12,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 192,
        "norm_topk_prob": False,
    },
    "qwen3_5": _nested(
        "Qwen3_5",
        HYBRID | {"intermediate_size": 256, "linear_num_value_heads": 12, "tie_word_embeddings": True},
        tie_word_embeddings=True,
    ),
    "qwen3_5_moe": _nested("Qwen3_5Moe", HYBRID_EXPERTS),
    # As Qwen's model cards tell people to edit config.json.
    "yarn": {key: value for key, value in QWEN3.items() if key != "rope_parameters"}
    | {
        "rope_theta": 1000000.0,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
    },
    # A text model saved by itself, and YaRN's other settings over a part of each head.
    "yarn_partial": HYBRID
    | {
        "architectures": ["Qwen3_5ForCausalLM"],
        "tie_word_embeddings": False,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "linear_attention"],
        "linear_num_value_heads": 4,
        "rope_parameters": PARTIAL_ROPE
        | {
            "rope_type": "yarn",
            "factor": 8.0,
            "original_max_position_embeddings": 512,
            "beta_fast": 16.0,
            "beta_slow": 2.0,
            "attention_factor": 1.125,
            "truncate": False,
        },
    },
} | tiny_families.KINDS

# Two groups or blocks to a row, and widths at which two and four ranks cut through them.
WIDE = {"hidden_size": 256, "intermediate_size": 384}
WIDE_EXPERTS = EXPERTS | WIDE | {"num_experts": 6, "norm_topk_prob": True}
WIDE_LLAMA = tiny.FAMILIES["llama3"].config | WIDE
WIDE_QWEN2 = (
    tiny.FAMILIES["qwen2"].config
    | WIDE
    | {"num_hidden_layers": 2, "use_sliding_window": False, "tie_word_embeddings": False}
)
HALVES = {"torch_dtype": "float16"}
NOT_MATRICES = [r"re:.*visual\.", r"re:mtp\.", r"re:.*mlp\.gate$", "re:.*shared_expert_gate$"]
HEADED = {"tie_word_embeddings": False, "vocab_size": 320}  # whole words of a quantised head's rows
FP8_ROWS = tiny_quantised.compressed(type="float", num_bits=8, strategy="channel")
QUANTISED = {
    "fp8_blocks": (QWEN3 | WIDE, tiny_quantised.FP8_BLOCKS),
    "fp8_channels": (WIDE_LLAMA, FP8_ROWS),
    "fp8_experts": (WIDE_EXPERTS, tiny_quantised.FP8_BLOCKS),
    "fp8_hybrid": (
        KINDS["qwen3_5_moe"],
        tiny_quantised.FP8_BLOCKS
        | {
            "modules_to_not_convert": [
                "lm_head",
                *(f"model.language_model.layers.0.linear_attn.in_proj_{name}" for name in "ab"),
                *(f"model.language_model.layers.{index}.mlp.shared_expert_gate" for index in range(2)),
                *(f"model.language_model.layers.{index}.mlp.gate" for index in range(2)),
            ]
        },
    ),
    "awq": (WIDE_QWEN2 | HALVES, tiny_quantised.AWQ),
    "awq_experts": (WIDE_EXPERTS | HALVES, tiny_quantised.AWQ | {"modules_to_not_convert": ["mlp.gate"]}),
    "gptq": (WIDE_LLAMA | HALVES, tiny_quantised.GPTQ),
    "gptq_asymmetric": (WIDE_QWEN2 | HALVES, tiny_quantised.GPTQ | {"sym": False, "group_size": 64}),
    "gptq_ordered": (WIDE_QWEN2 | HALVES, tiny_quantised.GPTQ | {"sym": False, "desc_act": True}),
    "compressed": (QWEN3 | WIDE, tiny_quantised.compressed_int4(128)),
    # Its recurrent layer and its shared experts stay in bf16.
    "compressed_asymmetric_hybrid": (
        KINDS["qwen3_5_moe"],
        tiny_quantised.compressed_int4(
            32, symmetric=False, ignore=[*NOT_MATRICES, r"re:.*linear_attn\.", r"re:.*shared_expert\."]
        ),
    ),
    # Activation order in all but the experts that the router chooses.
    "compressed_ordered_hybrid": (
        KINDS["qwen3_5_moe"],
        tiny_quantised.compressed_int4(
            64, actorder="group", ignore=[*NOT_MATRICES, r"re:.*\.experts\.", r"re:.*in_proj_[ab]$"]
        ),
    ),
    "awq_symmetric": (WIDE_QWEN2 | HALVES, tiny_quantised.AWQ | {"zero_point": False, "sym": True}),
    # Its exceptions: a head, 8 bits in other groups, and a matrix left alone.
    "auto_round": (
        WIDE_QWEN2 | HALVES | HEADED,
        tiny_quantised.AUTO_ROUND
        | {
            "extra_config": {
                "lm_head": {"bits": 4, "group_size": 32},
                "model.layers.0.mlp.down_proj": {"bits": 8, "group_size": 64},
                "model.layers.1.self_attn.o_proj": {"bits": 16, "data_type": "fp"},
            }
        },
    ),
    "auto_round_asymmetric": (
        WIDE_QWEN2 | HALVES,
        tiny_quantised.AUTO_ROUND | {"packing_format": "auto_round", "bits": 8, "sym": False},
    ),
    "compressed_mixture": (
        QWEN3 | WIDE | HEADED,
        tiny_quantised.compressed_mixture(
            {
                r".*0\.self_attn\.._proj|lm_head": FP8_ROWS,
                r".*0\.mlp\..*_proj": tiny_quantised.compressed(
                    packing="nvfp4-pack-quantized", **tiny_quantised.NVFP4
                ),
                r".*1\.mlp\..*_proj": tiny_quantised.compressed(
                    packing="mxfp4-pack-quantized", **tiny_quantised.MXFP4
                ),
                r".*1\.self_attn\.[qkv]_proj": tiny_quantised.compressed(
                    packing="int-quantized", type="int", num_bits=8, strategy="channel"
                ),
                r".*1\.self_attn\.o_proj": tiny_quantised.compressed(
                    type="int", num_bits=8, strategy="group", group_size=128, symmetric=False
                ),
            }
        ),
    ),
    "gpt_oss_mxfp4": (tiny_families.GPT_OSS, {"quant_method": "mxfp4"}),
    "modelopt_experts": (WIDE_EXPERTS, tiny_quantised.modelopt("NVFP4", ignore=["lm_head"])),
    # As NVIDIA publishes Qwen3.6: mixers in FP8, and the MLPs and the head in NVFP4.
    "modelopt_hybrid": (
        KINDS["yarn_partial"] | {"rope_parameters": PARTIAL_ROPE},
        tiny_quantised.modelopt(
            "MIXED_PRECISION",
            quantized_layers={
                module: {"quant_algo": "FP8" if "attn" in module else "W4A16_NVFP4"}
                for module in [
                    *(f"model.layers.0.self_attn.{part}_proj" for part in "qkvo"),
                    *(
                        f"model.layers.1.linear_attn.{part}"
                        for part in ["in_proj_qkv", "in_proj_z", "out_proj"]
                    ),
                    *(
                        f"model.layers.{i}.mlp.{part}_proj"
                        for i in range(2)
                        for part in ["gate", "up", "down"]
                    ),
                    "lm_head",
                ]
            },
        ),
    ),
}
KINDS |= {name: config | {"quantization_config": settings} for name, (config, settings) in QUANTISED.items()}

# Attention is sharp, and so are routers: the expert that rounding may swap for another then counts least.
GAINS = {
    "embed_tokens": 2,
    "lm_head": 2,
    "q_proj": 1.4,
    "k_proj": 1.4,
    "mlp.gate.": 3,
    "conv1d": 1.5,
    "router.": 3,
}


def _gain(name):
    return next((gain for word, gain in GAINS.items() if word in name), 1)


def values(config, name, shape):
    noise = tiny.noise(config["model_type"] + name, *shape)
    if name.endswith(("bias", "sinks")):
        return noise * (0.5 if name.endswith("bias") else 2)
    if len(shape) > 1:
        return noise * (_gain(name) / math.sqrt(shape[-1]))
    if name.endswith("A_log"):
        return noise * 1.5 - 3  # heads remember from a few tokens to hundreds
    if checkpoint_layout.is_gemma(config) and "k_norm" in name:  # nothing else scales its scores
        return (noise * 0.25 + 1) * 2 / math.sqrt(shape[0])
    if name.endswith("layer_scalar"):
        return noise * 0.1 + 0.7
    adds_one = checkpoint_layout.is_hybrid(config) and "linear_attn" not in name
    return noise * 0.25 + (0 if adds_one else 1)


def _fuse_experts(tensors):
    def stack(layer, word):
        names = [name for name in tensors if name.startswith(layer) and name.endswith(f"{word}_proj.weight")]
        return np.stack([tensors.pop(name) for name in names])

    first = "0.gate_proj.weight"
    for layer in [name.removesuffix(first) for name in tensors if name.endswith(f".experts.{first}")]:
        tensors[f"{layer}gate_up_proj"] = np.concatenate([stack(layer, "gate"), stack(layer, "up")], axis=1)
        tensors[f"{layer}down_proj"] = stack(layer, "down")


def _unused_tensors(hidden):
    """Some of a vision tower's and a prediction head's, with names that end as the text model's do."""
    shapes = {
        "model.visual.patch_embed.proj.weight": (32, 3, 2, 4, 4),
        "model.visual.blocks.0.attn.qkv.weight": (96, 32),
        "model.visual.merger.norm.weight": (32,),
        "mtp.fc.weight": (hidden, 2 * hidden),
        "mtp.layers.0.input_layernorm.weight": (hidden,),
        "mtp.norm.weight": (hidden,),
    }
    return {name: tiny.noise(name, *shape) for name, shape in shapes.items()}


def weights(name, pack=tiny_quantised.pack):
    """The tensors of one of KINDS by name, as tiny.write_weights() takes them."""
    config, tensors = KINDS[name], {}
    settings = config.get("quantization_config")
    for key, shape in (weight for shard in checkpoint_layout.shards(config) for weight in shard.items()):
        if settings and (own := tiny_quantised.settings_for(settings, key)):
            parts = pack(own, tiny_quantised.seeded(own, key, shape, _gain(key)))
            stem = key.removesuffix("weight")
            tensors |= {key if word == "weight" else stem + word: part for word, part in parts.items()}
        elif key.endswith(checkpoint_layout.F32_ENDINGS):
            tensors[key] = tiny.Typed("F32", values(config, key, shape))
        else:
            tensors[key] = values(config, key, shape)
    if name.endswith("_fused"):
        _fuse_experts(tensors)
    if "vision_config" in config and checkpoint_layout.is_hybrid(config):
        tensors |= _unused_tensors(config["text_config"]["hidden_size"])
    return tensors


def has_experts(name):
    return any(".experts." in key for shard in checkpoint_layout.shards(KINDS[name]) for key in shard)


def float_type(name):
    text = checkpoint_layout.text_config(KINDS[name])
    return text.get("dtype") or text["torch_dtype"]


def write(folder, name, tensors=None, **changes):
    """Writes one of KINDS. Keywords replace keys of the text model's config, and leave the tensors alone."""
    config = KINDS[name]
    config = config | (
        {"text_config": config["text_config"] | changes} if "text_config" in config else changes
    )
    return tiny.write_folder(folder, config, tensors or weights(name), float_type(name), shards=2)


if __name__ == "__main__":
    print(write(sys.argv[2], sys.argv[1]))
