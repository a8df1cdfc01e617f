"""The tensors that a published checkpoint holds for a config.json, and how many bytes of them a step reads.

shards() has only the language model's: a vision tower and a prediction head are left out.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

Config = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]

TYPE_BYTES = {"I64": 8, "F32": 4, "I32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "U8": 1}
FLOAT_TYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
QUANTISED_ENDINGS = ("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")
F32_ENDINGS = ("linear_attn.A_log", "linear_attn.norm.weight")


class Stored(NamedTuple):
    type: str  # as safetensors names it
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return TYPE_BYTES[self.type] * math.prod(self.shape)


def text_config(config: Config) -> Config:
    return dict(config | config.get("text_config", {}))


def is_hybrid(config: Config) -> bool:
    return str(config["model_type"]).startswith("qwen3_5")


def is_gemma(config: Config) -> bool:
    return str(config["model_type"]).startswith("gemma4")


def _head_size(text: Config) -> int:
    return int(text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"])


def key_width(config: Config) -> int:
    text = text_config(config)
    return int(_head_size(text) * text["num_key_value_heads"])


def _expert_count(text: Config) -> int:
    return int(text.get("num_experts") or text.get("num_local_experts") or 0)


def _of_layer(text: Config, index: int) -> Config:
    """The settings of one layer. Gemma's global layers have heads of their own."""
    if not is_gemma(text) or text["layer_types"][index] != "full_attention":
        return text | {"attention_k_eq_v": False}
    for number, exceptions in text.get("per_layer_config", {}).items():
        if int(number) == index:
            return dict(text | exceptions)
    heads = text["num_global_key_value_heads" if text.get("attention_k_eq_v") else "num_key_value_heads"]
    return text | {"head_dim": text["global_head_dim"], "num_key_value_heads": heads}


def _attention(text: Config) -> Shapes:
    hidden, keys, head_size = text["hidden_size"], key_width(text), _head_size(text)
    queries = head_size * text["num_attention_heads"]
    rows = {"q": queries * (2 if is_hybrid(text) else 1), "k": keys, "v": keys}
    if text.get("attention_k_eq_v"):
        del rows["v"]
    shapes: Shapes = {f"self_attn.{name}_proj.weight": (count, hidden) for name, count in rows.items()}
    shapes["self_attn.o_proj.weight"] = (hidden, queries)
    if text["model_type"] == "qwen2" or text.get("attention_bias"):
        shapes |= {f"self_attn.{name}_proj.bias": (count,) for name, count in rows.items()}
    if text.get("attention_bias"):
        shapes["self_attn.o_proj.bias"] = (hidden,)
    if text["model_type"].startswith(("qwen3", "gemma4")):
        shapes |= {f"self_attn.{name}_norm.weight": (head_size,) for name in "qk"}
    return shapes


def _recurrence(text: Config) -> Shapes:
    hidden, heads = text["hidden_size"], text["linear_num_value_heads"]
    values = heads * text["linear_value_head_dim"]
    channels = 2 * text["linear_num_key_heads"] * text["linear_key_head_dim"] + values
    return {
        "linear_attn.in_proj_qkv.weight": (channels, hidden),
        "linear_attn.in_proj_z.weight": (values, hidden),
        "linear_attn.in_proj_b.weight": (heads, hidden),
        "linear_attn.in_proj_a.weight": (heads, hidden),
        "linear_attn.conv1d.weight": (channels, 1, text["linear_conv_kernel_dim"]),
        "linear_attn.A_log": (heads,),
        "linear_attn.dt_bias": (heads,),
        "linear_attn.norm.weight": (text["linear_value_head_dim"],),
        "linear_attn.out_proj.weight": (hidden, values),
    }


def _feed_forward(name: str, hidden: int, wide: int) -> Shapes:
    return {
        f"{name}.gate_proj.weight": (wide, hidden),
        f"{name}.up_proj.weight": (wide, hidden),
        f"{name}.down_proj.weight": (hidden, wide),
    }


def _experts(text: Config) -> Shapes:
    hidden, wide, count = text["hidden_size"], text["moe_intermediate_size"], _expert_count(text)
    shapes: Shapes = {"mlp.gate.weight": (count, hidden)}
    if is_hybrid(text) and "quantization_config" not in text:
        shapes["mlp.experts.gate_up_proj"] = (count, 2 * wide, hidden)
        shapes["mlp.experts.down_proj"] = (count, hidden, wide)
    else:
        for expert in range(count):
            shapes |= _feed_forward(f"mlp.experts.{expert}", hidden, wide)
    if is_hybrid(text):
        shapes |= _feed_forward("mlp.shared_expert", hidden, text["shared_expert_intermediate_size"])
        shapes["mlp.shared_expert_gate.weight"] = (1, hidden)
    return shapes


def _gemma_feed_forward(text: Config) -> Shapes:
    hidden, wide, count = text["hidden_size"], text.get("moe_intermediate_size", 0), _expert_count(text)
    shapes = _feed_forward("mlp", hidden, text["intermediate_size"]) | {"layer_scalar": (1,)}
    norms = ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    if text.get("enable_moe_block"):
        norms += [
            "post_feedforward_layernorm_1",
            "pre_feedforward_layernorm_2",
            "post_feedforward_layernorm_2",
        ]
        shapes |= {"router.proj.weight": (count, hidden), "router.scale": (hidden,)}
        shapes["router.per_expert_scale"] = (count,)
        if "quantization_config" in text:
            for expert in range(count):
                shapes |= _feed_forward(f"experts.{expert}", hidden, wide)
        else:
            shapes["experts.gate_up_proj"] = (count, 2 * wide, hidden)
            shapes["experts.down_proj"] = (count, hidden, wide)
    return shapes | {f"{name}.weight": (hidden,) for name in norms}


def _gpt_oss_parts(text: Config) -> Shapes:
    """Its experts' matrices are transposed, with gates and ups in turn."""
    hidden, wide, count = text["hidden_size"], text["intermediate_size"], _expert_count(text)
    return {
        "self_attn.sinks": (text["num_attention_heads"],),
        "mlp.router.weight": (count, hidden),
        "mlp.router.bias": (count,),
        "mlp.experts.gate_up_proj": (count, hidden, 2 * wide),
        "mlp.experts.gate_up_proj_bias": (count, 2 * wide),
        "mlp.experts.down_proj": (count, wide, hidden),
        "mlp.experts.down_proj_bias": (count, hidden),
    }


def _layer(text: Config, index: int) -> Shapes:
    hidden = text["hidden_size"]
    is_recurrent = is_hybrid(text) and text["layer_types"][index] == "linear_attention"
    is_dense = index in text.get("mlp_only_layers", []) or (index + 1) % text.get("decoder_sparse_step", 1)
    shapes: Shapes = {"input_layernorm.weight": (hidden,)}
    shapes |= _recurrence(text) if is_recurrent else _attention(_of_layer(text, index))
    shapes["post_attention_layernorm.weight"] = (hidden,)
    if is_gemma(text):
        return shapes | _gemma_feed_forward(text)
    if text["model_type"] == "gpt_oss":
        return shapes | _gpt_oss_parts(text)
    if is_dense or not _expert_count(text):
        return shapes | _feed_forward("mlp", hidden, text["intermediate_size"])
    return shapes | _experts(text)


def shards(config: Config) -> Iterator[Shapes]:
    """The weights' shapes by name, before any quantisation: those outside the layers, then each layer's."""
    text, root = text_config(config), "model.language_model" if "text_config" in config else "model"
    head = "lm_head.weight"
    if config["model_type"] == "mistral3":
        root, head = "language_model.model", f"language_model.{head}"
    embedding = (text["vocab_size"], text["hidden_size"])
    outer: Shapes = {f"{root}.embed_tokens.weight": embedding, f"{root}.norm.weight": (text["hidden_size"],)}
    if not text.get("tie_word_embeddings"):
        outer[head] = embedding
    yield outer
    for index in range(text["num_hidden_layers"]):
        yield {f"{root}.layers.{index}.{name}": shape for name, shape in _layer(text, index).items()}


def with_biases(modules: Shapes) -> Shapes:
    weights = {f"{name}.weight": shape for name, shape in modules.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in modules.items()}


def qwen_tower(vision: Config) -> Shapes:
    hidden, wide, side = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    block: Shapes = {"norm1": (hidden,), "norm2": (hidden,), "attn.qkv": (3 * hidden, hidden)}
    block |= {"attn.proj": (hidden, hidden)}
    block |= {"mlp.linear_fc1": (wide, hidden), "mlp.linear_fc2": (hidden, wide)}
    modules = {f"blocks.{i}.{name}": shape for i in range(vision["depth"]) for name, shape in block.items()}
    modules |= {
        "patch_embed.proj": (hidden, 3, 2, side, side),
        "merger.norm": (hidden,),
        "merger.linear_fc1": (4 * hidden, 4 * hidden),
        "merger.linear_fc2": (vision["out_hidden_size"], 4 * hidden),
    }
    shapes = with_biases(modules) | {"pos_embed.weight": (vision["num_position_embeddings"], hidden)}
    return {f"model.visual.{name}": shape for name, shape in shapes.items()}


def _compressed(scheme: Config, floats: str, rows: int, columns: int) -> dict[str, Stored]:
    if scheme["type"] == "float":
        return {"weight": Stored("F8_E4M3", (rows, columns)), "weight_scale": Stored(floats, (rows, 1))}
    groups = columns // scheme["group_size"]
    return {
        "weight_packed": Stored("I32", (rows, columns // 8)),
        "weight_scale": Stored(floats, (rows, groups)),
        "weight_shape": Stored("I64", (2,)),
    } | ({} if scheme["symmetric"] else {"weight_zero_point": Stored("I32", (rows // 8, groups))})


def _modelopt(algorithm: str, rows: int, columns: int) -> dict[str, Stored]:
    if "NVFP4" not in algorithm:
        return {"weight": Stored("F8_E4M3", (rows, columns)), "weight_scale": Stored("F32", ())}
    return {
        "weight": Stored("U8", (rows, columns // 2)),
        "weight_scale": Stored("F8_E4M3", (rows, columns // 16)),
        "weight_scale_2": Stored("F32", ()),
    }


def _quantised(settings: Config, floats: str, rows: int, columns: int) -> dict[str, Stored]:
    """What stands for one matrix, by the last word of the name."""
    method = settings["quant_method"]
    if method == "compressed-tensors":
        return _compressed(settings["config_groups"]["group_0"]["weights"], floats, rows, columns)
    if method == "modelopt":
        return _modelopt(settings["quant_algo"], rows, columns)
    if method == "fp8":
        high, wide = settings["weight_block_size"]
        scales = Stored("F32", (math.ceil(rows / high), math.ceil(columns / wide)))
        return {"weight": Stored("F8_E4M3", (rows, columns)), "weight_scale_inv": scales}
    if method not in ("awq", "gptq"):
        raise SystemExit(
            f"no layout is known for {method}; use fp8, awq, gptq, modelopt or compressed-tensors"
        )
    groups = columns // settings["group_size"]
    parts = {"qzeros": Stored("I32", (groups, rows // 8)), "scales": Stored("F16", (groups, rows))}
    if method == "awq":
        return parts | {"qweight": Stored("I32", (columns, rows // 8))}
    return parts | {"qweight": Stored("I32", (columns // 8, rows)), "g_idx": Stored("I32", (columns,))}


def stored(config: Config, name: str, shape: tuple[int, ...]) -> dict[str, Stored]:
    """The tensors in the file that hold one of the weights in shards()."""
    text = text_config(config)
    floats = FLOAT_TYPES[text.get("dtype") or text.get("torch_dtype", "bfloat16")]
    if config["model_type"] == "gpt_oss" and "quantization_config" in config:
        if not name.endswith("_proj"):
            return {name: Stored(floats, shape)}
        groups = (shape[0], shape[2], shape[1] // 32)
        return {f"{name}_blocks": Stored("U8", (*groups, 16)), f"{name}_scales": Stored("U8", groups)}
    settings = config.get("quantization_config", {})
    if "quantized_layers" in settings:
        own = settings["quantized_layers"].get(name.removesuffix(".weight"))
        settings = own and settings | own
    elif not name.endswith(QUANTISED_ENDINGS):
        settings = None
    if settings:
        parts = _quantised(settings, floats, *shape)
        return {name.removesuffix("weight") + word: part for word, part in parts.items()}
    return {name: Stored("F32" if name.endswith(F32_ENDINGS) else floats, shape)}


def step_bytes(config: Config, streams: int = 1, context: float = 0, cache_bits: int = 16) -> float:
    """What a step of decoding must read: weights as they are stored, KV caches and f32 states.

    An untied embedding is not counted. Of the experts, those count that even routing is expected to choose.
    """
    text, total = text_config(config), 0.0
    for name, shape in (weight for shard in shards(config) for weight in shard.items()):
        size = sum(part.size for part in stored(config, name, shape).values())
        if ".experts." in name:
            chosen = text.get("top_k_experts") or text["num_experts_per_tok"]
            total += size * (1 - (1 - chosen / _expert_count(text)) ** streams)
        elif "embed_tokens" not in name or text.get("tie_word_embeddings"):
            total += size
        if name.endswith("k_proj.weight"):
            types = text.get("layer_types")
            slides = types and types[int(name.split(".")[-4])] == "sliding_attention"
            seen = min(context, text["sliding_window"]) if slides else context
            total += streams * seen * 2 * shape[0] * cache_bits / 8
        if name.endswith("in_proj_z.weight"):
            total += streams * shape[0] * text["linear_key_head_dim"] * 4
    return total
