"""Tiny seeded checkpoints that see, and their comparison with transformers. Needs only numpy."""

import json
import math

import checkpoint_layout
import parity
import pictures
import tiny
import tiny_kinds

WORDS = {
    "qwen3_5": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
    "gemma4": ["<|image|>", "<|image>", "<image|>"],
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    + [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)],
}
WRITTEN = {
    "qwen3_5": "<|vision_start|><|image_pad|><|vision_end|>",
    "gemma4": "<|image|>",
    "idefics3": "<image>",
}
IMAGE_TOKEN = tiny.VOCABULARY
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Heads of 72, as published; widths that need padding.
VISION = {
    "qwen3_5": {
        "model_type": "qwen3_5",
        "depth": 2,
        "hidden_size": 144,
        "num_heads": 2,
        "intermediate_size": 200,
        "patch_size": 4,
        "num_position_embeddings": 49,
        "out_hidden_size": 128,
    },
    "gemma4": {
        "num_hidden_layers": 2,
        "hidden_size": 96,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 72,
        "intermediate_size": 200,
        "patch_size": 4,
        "pooling_kernel_size": 2,
        "position_embedding_size": 160,
        "standardize": True,
    },
    "idefics3": {
        "num_hidden_layers": 2,
        "hidden_size": 128,
        "num_attention_heads": 2,
        "intermediate_size": 192,
        "patch_size": 4,
        "image_size": 24,
    },
}
PROCESSORS = {
    "qwen3_5": {
        "patch_size": 4,
        "size": {"shortest_edge": 16 * 64, "longest_edge": 60 * 64},
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.3, 0.25, 0.5],
    },
    "gemma4": {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    "idefics3": {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}},
}
QWEN, GEMMA = tiny_kinds.KINDS["qwen3_5"], tiny_kinds.KINDS["gemma4"]
LLAMA = tiny.FAMILIES["llama3"].config | {"vocab_size": 320, "pad_token_id": 0}
CONFIGS = {
    # A low base, so that every axis of RoPE counts in so short a prompt.
    "qwen3_5": QWEN
    | {
        "text_config": QWEN["text_config"]
        | {"rope_parameters": tiny_kinds.PARTIAL_ROPE | {"rope_theta": 50}},
        "vision_start_token_id": IMAGE_TOKEN + 1,
    },
    "gemma4": GEMMA | {"text_config": GEMMA["text_config"] | {"use_bidirectional_attention": "vision"}},
    "idefics3": {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "text_config": LLAMA,
        "scale_factor": 2,
        "tie_word_embeddings": False,
    },
}


def _blocks(prefix, shapes):
    return {f"{prefix}.{block}.{name}": shape for block in range(2) for name, shape in shapes.items()}


def _gemma_shapes(hidden, wide, features):
    norms = ["input", "post_attention", "pre_feedforward", "post_feedforward"]
    block = {f"{name}_layernorm.weight": (hidden,) for name in norms}
    block |= {f"self_attn.{name}_norm.weight": (72,) for name in "qk"}
    block |= {f"self_attn.{name}_proj.linear.weight": (144, hidden) for name in "qkv"}
    block |= {f"mlp.{name}_proj.linear.weight": (wide, hidden) for name in ["gate", "up"]}
    block |= {"self_attn.o_proj.linear.weight": (hidden, 144), "mlp.down_proj.linear.weight": (hidden, wide)}
    shapes = _blocks("encoder.layers", block) | {
        "patch_embedder.input_proj.weight": (hidden, 48),
        "patch_embedder.position_embedding_table": (2, 160, hidden),
        "std_bias": (hidden,),
        "std_scale": (hidden,),
    }
    shapes = {f"model.vision_tower.{name}": shape for name, shape in shapes.items()}
    return shapes | {"model.embed_vision.embedding_projection.weight": (features, hidden)}


def _idefics_shapes(hidden, wide, features):
    block = {f"self_attn.{name}_proj": (hidden, hidden) for name in ["q", "k", "v", "out"]}
    block |= {"layer_norm1": (hidden,), "layer_norm2": (hidden,)}
    block |= {"mlp.fc1": (wide, hidden), "mlp.fc2": (hidden, wide)}
    modules = _blocks("encoder.layers", block)
    modules |= {"embeddings.patch_embedding": (hidden, 3, 4, 4), "post_layernorm": (hidden,)}
    shapes = checkpoint_layout.with_biases(modules) | {"embeddings.position_embedding.weight": (36, hidden)}
    shapes = {f"model.vision_model.{name}": shape for name, shape in shapes.items()}
    return shapes | {"model.connector.modality_projection.proj.weight": (features, 4 * hidden)}


def _values(name, shape):
    noise = tiny.noise(name, *shape)
    if name.endswith("bias") or "pos_embed" in name or "position_embedding" in name:
        return noise * 0.5
    if len(shape) > 1:
        return noise * (1.4 / math.sqrt(math.prod(shape[1:])))
    return (noise * 0.25 + 1) * (2 / math.sqrt(shape[0]) if "k_norm" in name else 1)


def weights(name):
    if name == "idefics3":
        text = {key.replace("model.", "model.text_model."): t for key, t in tiny.weights(LLAMA).items()}
    else:
        text = {key: t for key, t in tiny_kinds.weights(name).items() if "visual" not in key}
    vision, features = VISION[name], CONFIGS[name]["text_config"]["hidden_size"]
    if name == "qwen3_5":
        shapes = checkpoint_layout.qwen_tower(vision)
    else:
        of_family = _gemma_shapes if name == "gemma4" else _idefics_shapes
        shapes = of_family(vision["hidden_size"], vision["intermediate_size"], features)
    return text | {key: _values(key, shape) for key, shape in shapes.items()}


def write(folder, name, tensors=None, **text_changes):
    config = CONFIGS[name] | {"vision_config": VISION[name], "image_token_id": IMAGE_TOKEN}
    config["text_config"] = config["text_config"] | text_changes
    folder = tiny.write_folder(folder, config, tensors or weights(name), "bfloat16")
    tokenizer = tiny.tokenizer()
    added = tokenizer["added_tokens"]
    added += [added[0] | {"id": IMAGE_TOKEN + i, "content": word} for i, word in enumerate(WORDS[name])]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("IMAGE", WRITTEN[name]))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[name]))
    return folder


# ---- Against transformers

# One is scaled down and the other up.
QUESTION = [
    "Look at",
    pictures.pattern(101, 58, 1),
    "and",
    pictures.pattern(17, 30, 2),
    "What is in the second?",
]


def question():
    return pictures.user(*(part if isinstance(part, str) else pictures.png(part) for part in QUESTION))


def answer(client, messages, max_tokens=12, **fields):
    """The ids of a greedy answer, {id: log-probability} for each of them, and the usage."""
    fields |= {"temperature": 0, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    whole = client.post(
        "/v1/chat/completions",
        messages=messages,
        max_tokens=max_tokens,
        return_tokens_as_token_ids=True,
        **fields,
    )
    rows = whole["choices"][0]["logprobs"]["content"]
    ids = [int(row["token"].removeprefix("token_id:")) for row in rows]
    tops = [
        {int(t["token"].removeprefix("token_id:")): t["logprob"] for t in row["top_logprobs"]} for row in rows
    ]
    return ids, tops, whole["usage"]


def errors(client, expected, messages):
    """In nats, up to the first token at which the answers part; and whether they are the same."""
    assert client.post("/tokenize", messages=messages)["tokens"] == expected["prompt"]
    ids, tops, usage = answer(client, messages, len(expected["continuation"]))
    assert usage["prompt_tokens"] == len(expected["prompt"])
    return list(parity.errors(expected, [None, *ids], tops)), ids == expected["continuation"]
