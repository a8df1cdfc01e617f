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
AUTO_ROUND = {
    "quant_method": "auto-round",
    "packing_format": "auto_round:auto_gptq",
    "data_type": "int",
    "bits": 4,
    "group_size": 128,
    "sym": True,
}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
MXFP4 = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], "<f4")


def compressed(ignore=(), packing=None, **weights):
    """A quantization_config of compressed-tensors. FP8 checkpoints also ask for FP8 activations."""
    scheme = {"symmetric": True, "dynamic": False, "group_size": None, "actorder": None} | weights
    is_fp8 = (scheme["type"], scheme["num_bits"]) == ("float", 8)
    activations = scheme | {"strategy": "token", "dynamic": True} if is_fp8 else None
    packing = {"format": packing or ("float-quantized" if scheme["type"] == "float" else "pack-quantized")}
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


def compressed_mixture(parts):
    """`parts` has a result of compressed() for each pattern of modules."""
    groups = {
        f"group_{index}": part["config_groups"]["group_0"] | {"targets": [f"re:{pattern}"]}
        for index, (pattern, part) in enumerate(parts.items())
    }
    return next(iter(parts.values())) | {"format": "mixed-precision", "config_groups": groups, "ignore": []}


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | settings


def scheme_of(settings):
    """The settings that concern weights."""
    return settings["config_groups"]["group_0"]["weights"] if "config_groups" in settings else settings


def type_of(settings):
    """As tpd names it."""
    scheme, method = scheme_of(settings), settings["quant_method"]
    bits = scheme.get("bits") or scheme.get("num_bits")
    if method == "modelopt":
        return "nvfp4" if "NVFP4" in settings["quant_algo"] else "fp8"
    if method in ("fp8", "mxfp4"):
        return method
    if scheme.get("type") == "float":
        return "fp8" if bits == 8 else {16: "nvfp4", 32: "mxfp4"}[scheme["group_size"]]
    return f"int{bits}"


def packing_of(settings):
    """The method whose layout it has."""
    borrowed = {"auto_round:auto_gptq": "gptq", "auto_round": "gptq_v2"}
    return borrowed.get(settings.get("packing_format"), settings["quant_method"])


def has_order(settings):
    scheme = scheme_of(settings)
    return (scheme["group_size"] or 0) > 0 and bool(scheme.get("desc_act") or scheme.get("actorder"))


def covers(settings, name):
    patterns = [entry.removeprefix("re:") for entry in settings.get("ignore", [])]
    is_ignored = any(re.match(pattern, name.removesuffix(".weight")) for pattern in patterns)
    return name.endswith(checkpoint_layout.QUANTISED_ENDINGS) and not is_ignored


def settings_for(settings, name):
    """Those of a checkpoint whose matrices are all like the named one; None if that is not quantised."""
    module = name.removesuffix(".weight")
    if "quantized_layers" in settings:
        own = settings["quantized_layers"].get(module)
        return own and modelopt(own["quant_algo"])
    if settings.get("format") == "mixed-precision":
        for group in settings["config_groups"].values():
            if re.fullmatch(group["targets"][0].removeprefix("re:"), module):
                return settings | {"format": group["format"], "config_groups": {"group_0": group}}
        return None
    if settings["quant_method"] == "mxfp4":
        return settings if name.endswith("_proj") else None
    if own := settings.get("extra_config", {}).get(module):
        return settings | own if own["bits"] < 16 else None
    return settings if covers(settings, name) else None


@dataclasses.dataclass
class Matrix:
    codes: np.ndarray  # [rows][columns]: e4m3 bytes, e2m1 nibbles or unsigned integers
    scales: np.ndarray  # [rows, or blocks of rows][groups] in f32, exact in both 16-bit types
    zeros: np.ndarray | None  # the integers' zero points, shaped as the scales
    order: np.ndarray | None = None  # [columns]: each one's group, in activation order
    global_scale: np.ndarray | None = None  # NVFP4's, as it is stored
    experts: int = 1  # among whom gpt-oss shares the rows out


def _scales(name, typical, *shape):
    values = (1 + tiny.noise(f"{name} scales", *shape) * 0.4) * typical
    return (values.view("<u4") & 0xFFFF0000).view("<f4")


def _e4m3(values):
    """In f16, a 256th of a number has the exponent that the number has in e4m3."""
    bits = (values / 256).astype("<f2").view("<u2")
    return ((bits >> 8 & 0x80) | (bits >> 7 & 0x7F)).astype(np.uint8)


def _seeded_fp8(settings, name, shape, deviation):
    usual = shape if settings["quant_method"] == "modelopt" else (1, shape[1])
    high, wide = settings.get("weight_block_size", usual)
    # A product of two noises reaches from the subnormals to the top binade.
    codes = _e4m3(tiny.noise(name, *shape) * tiny.noise(f"{name} again", *shape) * 149)
    scales = _scales(name, deviation / 149, shape[0] // high, shape[1] // wide)
    return Matrix(codes, scales, None)


def _seeded_fp4(settings, name, shape, deviation):
    codes = ((tiny.noise(name, *shape) / math.sqrt(3) + 1) * 8).astype(np.uint8).clip(0, 15)
    codes[codes == 8] = 0  # libraries differ on the sign of zero
    block, typical = (16 if type_of(settings) == "nvfp4" else 32), deviation / 4
    powers = np.exp2(np.rint(tiny.noise(f"{name} powers", shape[0], shape[1] // block) * 0.7))
    if block == 32:
        return Matrix(codes, powers * np.float32(2 ** round(math.log2(typical))), None)
    scales = powers * np.rint(12 + tiny.noise(f"{name} scales", *powers.shape) * 2) * 8  # exact in e4m3
    factor = (1 + tiny.noise(f"{name} global", 1) * 0.4) * np.float32(typical / 96)
    return Matrix(
        codes, scales, None, global_scale=factor if settings["quant_method"] == "modelopt" else 1 / factor
    )


def groups_of(order, columns, group_size):
    return np.arange(columns) // group_size if order is None else order


def seeded_order(name, columns, group_size):
    """Matrices that have the same input have the same order, as a quantiser leaves them."""
    source = re.sub(r"\b([qkv]_proj|gate_proj|up_proj|in_proj_\w+)\.", "input.", name)
    return np.argsort(tiny.noise(f"{source} order", columns), kind="stable") // group_size


def _seeded_integers(settings, name, shape, deviation):
    scheme, unit = scheme_of(settings), 16 if type_of(settings) == "int8" else 1
    group = scheme["group_size"] or shape[1]
    grid = (shape[0], shape[1] // group)
    noise = tiny.noise(f"{name} zeros", *grid) * (not scheme.get("sym", scheme.get("symmetric")))
    # GPTQ stores a zero point less one, so it has no 0.
    zeros = np.rint((8 + noise * noise * noise * 1.6) * unit).clip(
        packing_of(settings) == "gptq", 16 * unit - 1
    )
    order = seeded_order(name, shape[1], group) if has_order(settings) else None
    codes = np.rint(tiny.noise(name, *shape) * 4.5 * unit) + zeros[:, groups_of(order, shape[1], group)]
    scales = _scales(name, deviation / 4.5 / unit, *grid)
    return Matrix(codes.clip(0, 16 * unit - 1).astype(np.uint8), scales, zeros.astype(np.uint8), order)


def seeded(settings, name, shape, gain):
    if len(shape) == 3:  # gpt-oss's experts, whose shape is that of transposed matrices
        matrix = seeded(settings, name, (shape[0] * shape[2], shape[1]), gain)
        return dataclasses.replace(matrix, experts=shape[0])
    make = {"fp8": _seeded_fp8, "nvfp4": _seeded_fp4, "mxfp4": _seeded_fp4}.get(
        type_of(settings), _seeded_integers
    )
    return make(settings, name, shape, gain / math.sqrt(shape[1]))


def _words(elements, order):
    """Packs along the rows. `order` says which element of a word goes where, from the lowest bits up."""
    runs, bits = elements.reshape(len(elements), -1, len(order)).astype("<u4"), 32 // len(order)
    return sum(runs[:, :, element] << bits * place for place, element in enumerate(order))


def _integers(values):
    return tiny.Typed("I32", values.astype("<u4"))


def _pack_fp8(settings, matrix):
    elements = {"weight": tiny.Typed("F8_E4M3", matrix.codes)}
    if settings["quant_method"] == "modelopt":
        return elements | {"weight_scale": tiny.Typed("F32", matrix.scales.reshape(()))}
    if settings["quant_method"] == "fp8":
        return elements | {"weight_scale_inv": tiny.Typed("F32", matrix.scales)}
    return elements | {"weight_scale": matrix.scales}


def _pack_fp4(settings, matrix):
    elements = tiny.Typed("U8", matrix.codes[:, ::2] | matrix.codes[:, 1::2] << 4)
    if matrix.global_scale is None:
        exponents = tiny.Typed("U8", (matrix.scales.view("<u4") >> 23).astype(np.uint8))
        if settings["quant_method"] == "mxfp4":
            exponents.values = exponents.values.reshape(matrix.experts, -1, matrix.scales.shape[1])
            return {
                "_blocks": tiny.Typed("U8", elements.values.reshape(*exponents.shape, 16)),
                "_scales": exponents,
            }
        return {"weight_packed": elements, "weight_scale": exponents}
    scales = {"weight_scale": tiny.Typed("F8_E4M3", _e4m3(matrix.scales))}
    if settings["quant_method"] == "modelopt":
        return scales | {
            "weight": elements,
            "weight_scale_2": tiny.Typed("F32", matrix.global_scale.reshape(())),
        }
    return scales | {"weight_packed": elements, "weight_global_scale": tiny.Typed("F32", matrix.global_scale)}


def _pack_integers(settings, matrix):
    method, codes, scales, zeros = packing_of(settings), matrix.codes, matrix.scales, matrix.zeros
    in_turn = range(4 if type_of(settings) == "int8" else 8)
    if settings.get("format") == "int-quantized":
        return {"weight": tiny.Typed("I8", codes ^ 128), "weight_scale": scales}
    if method == "compressed-tensors":
        points = {"weight_zero_point": _integers(_words(zeros.T, in_turn).T)}
        order = {} if matrix.order is None else {"weight_g_idx": _integers(matrix.order)}
        shape = tiny.Typed("I64", np.array(codes.shape, "<i8"))
        parts = {
            "weight_packed": _integers(_words(codes, in_turn)),
            "weight_scale": scales,
            "weight_shape": shape,
        }
        return parts | ({} if scheme_of(settings)["symmetric"] else points) | order
    halves = tiny.Typed("F16", scales.T.astype("<f2"))
    if method == "awq":
        evens_first = [0, 2, 4, 6, 1, 3, 5, 7]
        qweight, qzeros = (_integers(_words(values.T, evens_first)) for values in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": halves}
    order = {"g_idx": _integers(groups_of(matrix.order, codes.shape[1], settings["group_size"]))}
    return {
        "qweight": _integers(_words(codes, in_turn).T),
        "qzeros": _integers(_words(zeros.T - (method == "gptq"), in_turn)),
        "scales": halves,
    } | (order if settings["quant_method"] == "gptq" else {})


def pack(settings, matrix):
    """The tensors that stand for the matrix, by the last word of the name."""
    packers = {"fp8": _pack_fp8, "nvfp4": _pack_fp4, "mxfp4": _pack_fp4}
    return packers.get(type_of(settings), _pack_integers)(settings, matrix)


def digest(tensors, dtype):
    """Of every tensor's name, type, shape and bytes."""
    total = hashlib.sha256()
    for name in sorted(tensors):
        type_name, stored = tiny.encode(tensors[name], dtype)
        total.update(f"{name} {type_name} {tensors[name].shape}".encode() + stored)
    return total.hexdigest()
