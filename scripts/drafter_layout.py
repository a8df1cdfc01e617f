"""The names and shapes of drafters' tensors, as their published folders have them."""

import re

import checkpoint_layout
from checkpoint_layout import Config, Shapes


def _flat(config: Config) -> Shapes:
    return {name: shape for shard in checkpoint_layout.shards(config) for name, shape in shard.items()}


def mtp(config: Config) -> Shapes:
    """The head of a Qwen3.5: a layer of full attention, and what goes before and after it."""
    text = checkpoint_layout.text_config(config)
    hidden, attends = text["hidden_size"], f".layers.{text['layer_types'].index('full_attention')}."
    layer = {name.partition(attends)[2]: shape for name, shape in _flat(config).items() if attends in name}
    shapes: Shapes = {f"mtp.layers.0.{name}": shape for name, shape in layer.items()}
    for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        shapes[f"mtp.{norm}.weight"] = (hidden,)
    return shapes | {"mtp.fc.weight": (hidden, 2 * hidden)}


def assistant(config: Config) -> Shapes:
    """A Gemma without keys and values, between two projections."""
    text = config["text_config"] | {"tie_word_embeddings": config.get("tie_word_embeddings", True)}
    hidden, backbone = text["hidden_size"], config["backbone_hidden_size"]
    shapes = {name: shape for name, shape in _flat(text).items() if not re.search(r"attn\.[kv]_", name)}
    return shapes | {
        "pre_projection.weight": (hidden, 2 * backbone),
        "post_projection.weight": (backbone, hidden),
    }


def dflash(config: Config) -> Shapes:
    own, hidden = config["dflash_config"], config["hidden_size"]
    plain = _flat(config | {"tie_word_embeddings": True})
    shapes = {
        name.removeprefix("model."): shape for name, shape in plain.items() if "embed_tokens" not in name
    }
    shapes |= {"fc.weight": (hidden, hidden * len(own["target_layer_ids"])), "hidden_norm.weight": (hidden,)}
    if "selector_rank" not in own:
        return shapes

    taps, rank = own["conv_kernel_size"], own["selector_rank"]
    for layer in range(config["num_hidden_layers"]):
        for half in (f"layers.{layer}.attention_conv", f"layers.{layer}.mlp_conv"):
            shapes[f"{half}.base_kernel"] = (2, taps, hidden)
            shapes[f"{half}.kernel_projection.weight"] = (2 * taps * hidden // own["conv_group_size"], hidden)
    shapes["candidate_selector.hidden_projection.weight"] = (rank, hidden)
    for book in ("predecessor_codebook", "successor_codebook"):
        shapes[f"candidate_selector.{book}"] = (config["vocab_size"], rank)
    return shapes
