"""The configurations of tiny Gemma 4, gpt-oss and Mistral 3 checkpoints, which tiny_kinds.py writes."""

import tiny

COMMON = {
    "dtype": "bfloat16",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 320,
    "eos_token_id": tiny.END_OF_TURN,
    "max_position_embeddings": 4096,
}
GEMMA = COMMON | {
    "model_type": "gemma4_text",
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 28,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 8.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1000.0, "partial_rotary_factor": 0.25},
    },
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
# Its limit is low enough to be reached.
GPT_OSS = COMMON | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 24,
    "num_attention_heads": 8,
    "attention_bias": True,
    "intermediate_size": 160,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 128,
        "truncate": False,
    },
}


def _nested(class_name, text, **outer):
    identity = {"architectures": [f"{class_name}ForConditionalGeneration"], "model_type": class_name.lower()}
    return identity | {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]} | outer


def _mistral3(text):
    tower = {"model_type": "pixtral", "num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
    return _nested(
        "Mistral3", COMMON | {"sliding_window": None, "rms_norm_eps": 1e-5} | text, vision_config=tower
    )


KINDS = {
    # It has the published heads, and a hidden size whose root is not a bf16 number.
    "gemma4": _nested(
        "Gemma4",
        GEMMA
        | KEYS_AS_VALUES
        | {
            "hidden_size": 160,
            "head_dim": 256,
            "global_head_dim": 512,
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        },
    ),
    "gemma4_moe": _nested(
        "Gemma4",
        GEMMA
        | KEYS_AS_VALUES
        | {
            "global_head_dim": 128,
            "intermediate_size": 192,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 3,
            "moe_intermediate_size": 96,
        },
    ),
    # A text model as transformers saves it by itself. Its global layers have values of their own.
    "gemma4_unified": {key: value for key, value in GEMMA.items() if "per_layer" not in key}
    | {
        "architectures": ["Gemma4UnifiedForCausalLM"],
        "model_type": "gemma4_unified_text",
        "per_layer_config": {"1": {"head_dim": 128, "num_key_value_heads": 4}},
    },
    "gpt_oss": GPT_OSS,
    "mistral3": _mistral3({"model_type": "mistral", "rope_theta": 1e9, "tie_word_embeddings": False}),
    "ministral3": _mistral3(
        {
            "model_type": "ministral3",
            "tie_word_embeddings": True,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e6,
                "factor": 128.0,
                "original_max_position_embeddings": 32,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        }
    ),
}
