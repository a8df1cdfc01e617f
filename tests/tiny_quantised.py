"""Seeded quantised matrices, packed as each format stores them. Needs only numpy.

The recorder has each format's own library pack the same matrices, and keeps the digest of those bytes; the
tests hold this file to that digest.
"""

import dataclasses
import hashlib
import math
import re

import numpy as np

import checkpoint_layout
import tiny

FP8_BLOCKS = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
AWQ = {
    "quant_method": "awq",
    "version": "gemm",
    "bits": 4,
    "group_size": 128,
    "zero_point": True,
    "modules_to_not_convert": None,
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}


def compressed(ignore=(), **weights):
    """A quantization_config of compressed-tensors. FP8 checkpoints also ask for FP8 activations."""
    scheme = {"symmetric": True, "dynamic": False, "group_size": None, "actorder": None} | weights
    is_fp8 = scheme["type"] == "float"
    activations = scheme | {"strategy": "token", "dynamic": True} if is_fp8 else None
    packing = {"format": "float-quantized" if is_fp8 else "pack-quantized"}
    group = {"targets": ["Linear"], "weights": scheme, "input_activations": activations}
    return packing | {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "config_groups": {"group_0": packing | group | {"output_activations": None}},
        "ignore": ["lm_head", *ignore],
        "kv_cache_scheme": None,
        "sparsity_config": {},
        "transform_config": {},
    }


def compressed_int4(group_size, **settings):
    return compressed(type="int", num_bits=4, strategy="group", group_size=group_size, **settings)


def scheme_of(settings):
    """The settings that concern weights."""
    return settings["config_groups"]["group_0"]["weights"] if "config_groups" in settings else settings


def is_fp8(settings):
    return settings["quant_method"] == "fp8" or scheme_of(settings).get("type") == "float"


def has_order(settings):
    scheme = scheme_of(settings)
    return scheme["group_size"] > 0 and bool(scheme.get("desc_act") or scheme.get("actorder"))


def covers(settings, name):
    patterns = [entry.removeprefix("re:") for entry in settings.get("ignore", [])]
    is_ignored = any(re.match(pattern, name.removesuffix(".weight")) for pattern in patterns)
    return name.endswith(checkpoint_layout.QUANTISED_ENDINGS) and not is_ignored


@dataclasses.dataclass
class Matrix:
    codes: np.ndarray  # [rows][columns]: e4m3 bytes, or 0 to 15
    scales: np.ndarray  # [rows, or blocks of rows][groups] in f32, exact in both 16-bit types
    zeros: np.ndarray | None  # the 4-bit zero points, shaped as the scales
    order: np.ndarray | None = None  # [columns]: each one's group, in activation order


def _scales(name, typical, *shape):
    values = (1 + tiny.noise(f"{name} scales", *shape) * 0.4) * typical
    return (values.view("<u4") & 0xFFFF0000).view("<f4")


def _seeded_fp8(settings, name, shape, deviation):
    high, wide = settings.get("weight_block_size", (1, shape[1]))
    # A product of two noises reaches from the subnormals to the top binade. In f16, a 256th of a number has
    # the exponent that the number has in e4m3.
    halves = (tiny.noise(name, *shape) * tiny.noise(f"{name} again", *shape) * (149 / 256)).astype("<f2")
    codes = (halves.view("<u2") >> 8 & 0x80) | (halves.view("<u2") >> 7 & 0x7F)
    scales = _scales(name, deviation / 149, shape[0] // high, shape[1] // wide)
    return Matrix(codes.astype(np.uint8), scales, None)


def groups_of(order, columns, group_size):
    return np.arange(columns) // group_size if order is None else order


def seeded_order(name, columns, group_size):
    """Matrices that have the same input have the same order, as a quantiser leaves them."""
    source = re.sub(r"\b([qkv]_proj|gate_proj|up_proj|in_proj_\w+)\.", "input.", name)
    return np.argsort(tiny.noise(f"{source} order", columns), kind="stable") // group_size


def _seeded_int4(settings, name, shape, deviation):
    scheme = scheme_of(settings)
    grid = (shape[0], shape[1] // scheme["group_size"])
    noise = tiny.noise(f"{name} zeros", *grid) * (not scheme.get("sym", scheme.get("symmetric")))
    # GPTQ stores a zero point less one, so it has no 0.
    zeros = np.rint(8 + noise * noise * noise * 1.6).clip(settings["quant_method"] == "gptq", 15)
    order = seeded_order(name, shape[1], scheme["group_size"]) if has_order(settings) else None
    codes = (
        np.rint(tiny.noise(name, *shape) * 4.5) + zeros[:, groups_of(order, shape[1], scheme["group_size"])]
    )
    scales = _scales(name, deviation / 4.5, *grid)
    return Matrix(codes.clip(0, 15).astype(np.uint8), scales, zeros.astype(np.uint8), order)


def seeded(settings, name, shape, gain):
    make = _seeded_fp8 if is_fp8(settings) else _seeded_int4
    return make(settings, name, shape, gain / math.sqrt(shape[1]))


def _words(nibbles, order=range(8)):
    """Packs along the rows. `order` says which of eight elements goes where, from the lowest bits up."""
    eights = nibbles.reshape(len(nibbles), -1, 8).astype("<u4")
    return sum(eights[:, :, element] << 4 * place for place, element in enumerate(order))


def _integers(values):
    return tiny.Typed("I32", values.astype("<u4"))


def pack(settings, matrix):
    """The tensors that stand for the matrix, by the last word of the name."""
    method, codes, scales, zeros = settings["quant_method"], matrix.codes, matrix.scales, matrix.zeros
    if method == "fp8":
        return {"weight": tiny.Typed("F8_E4M3", codes), "weight_scale_inv": tiny.Typed("F32", scales)}
    if is_fp8(settings):
        return {"weight": tiny.Typed("F8_E4M3", codes), "weight_scale": scales}
    if method == "compressed-tensors":
        points = (
            {} if scheme_of(settings)["symmetric"] else {"weight_zero_point": _integers(_words(zeros.T).T)}
        )
        order = {} if matrix.order is None else {"weight_g_idx": _integers(matrix.order)}
        shape = tiny.Typed("I64", np.array(codes.shape, "<i8"))
        parts = {"weight_packed": _integers(_words(codes)), "weight_scale": scales, "weight_shape": shape}
        return parts | points | order
    halves = tiny.Typed("F16", scales.T.astype("<f2"))
    if method == "awq":
        evens_first = [0, 2, 4, 6, 1, 3, 5, 7]
        qweight, qzeros = (_integers(_words(values.T, evens_first)) for values in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": halves}
    return {
        "qweight": _integers(_words(codes).T),
        "qzeros": _integers(_words(zeros.T - 1)),
        "scales": halves,
        "g_idx": _integers(groups_of(matrix.order, codes.shape[1], settings["group_size"])),
    }


def digest(tensors, dtype):
    """Of every tensor's name, type, shape and bytes."""
    total = hashlib.sha256()
    for name in sorted(tensors):
        type_name, stored = tiny.encode(tensors[name], dtype)
        total.update(f"{name} {type_name} {tensors[name].shape}".encode() + stored)
    return total.hexdigest()
