"""Packs and unpacks matrices with each format's own library, for record_references.py.

Needs autoawq, auto-gptq and compressed-tensors. Install the first two with `--no-deps`, or they replace torch
and transformers. For FP8 in blocks, the library is transformers.

compressed-tensors has dropped activation order. Record the kind that has it apart from the others, with
version 0.10.2 on PYTHONPATH.
"""

import importlib
import importlib.metadata
import importlib.util
import sys

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import tiny
import tiny_quantised

VERSIONS = {name: importlib.metadata.version(name) for name in ["autoawq", "auto-gptq", "compressed-tensors"]}
TYPE_NAMES = {
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.int64: "I64",
}


def _import_alone(name):
    """Passes over the package's __init__.py, which loads model classes that need an older transformers."""
    package = name.partition(".")[0]
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)


awq = _import_alone("awq.modules.linear.gemm")
gptq = _import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda_old")
ordered_gptq = _import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")


def _compressor(settings):
    scheme = QuantizationConfig.model_validate(settings).config_groups["group_0"]
    return BaseCompressor.get_value_from_registry(settings["format"]), scheme


def _gptq_layer(settings, columns, rows, dtype):
    module = ordered_gptq if settings["desc_act"] else gptq
    return module.QuantLinear(4, settings["group_size"], columns, rows, bias=False, weight_dtype=dtype)


def _linear(weight):
    linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
    linear.weight.data = weight
    return linear


def _pack_int4(settings, codes, scales, zeros, order, dtype):
    """The libraries take real weights, and round them to the codes again."""
    group, (rows, columns) = tiny_quantised.scheme_of(settings)["group_size"], codes.shape
    groups = torch.from_numpy(tiny_quantised.groups_of(order, columns, group)).int()
    weight = (codes - zeros[:, groups]) * scales[:, groups]
    if settings["quant_method"] == "awq":
        layer = awq.WQLinear_GEMM.from_linear(_linear(weight), 4, group, scales=scales.T, zeros=zeros.T)
        return layer.state_dict()
    if settings["quant_method"] == "gptq":
        layer = _gptq_layer(settings, columns, rows, torch.float16)
        layer.pack(_linear(weight.half()), scales, zeros, groups)
        return layer.state_dict()
    compressor, scheme = _compressor(settings)
    signed = (zeros - 8).to(torch.int8)
    state = {"weight": weight, "weight_scale": scales.to(dtype), "weight_zero_point": signed}
    if order is None:
        return compressor.compress(state, scheme)
    packed = compressor().compress_weight(weight, scales, scheme.weights, signed, groups)
    return packed | {"weight_scale": state["weight_scale"], "weight_g_idx": groups}


def pack(settings, matrix, dtype):
    """What the library saves for a tiny_quantised.Matrix, by the last word of the name."""
    codes, scales = torch.from_numpy(matrix.codes), torch.from_numpy(matrix.scales)
    if not tiny_quantised.is_fp8(settings):
        zeros = torch.from_numpy(matrix.zeros).float()
        return _pack_int4(settings, codes.float(), scales, zeros, matrix.order, dtype)
    elements = codes.view(torch.float8_e4m3fn)
    if settings["quant_method"] == "fp8":
        return {"weight": elements, "weight_scale_inv": scales}
    compressor, scheme = _compressor(settings)
    return compressor.compress(
        {"weight": elements.float() * scales, "weight_scale": scales.to(dtype)}, scheme
    )


def unpack(settings, parts):
    """The weights that the library reads from them. Scales are widened first, so that no product rounds."""
    parts = {word: part.float() if "scale" in word else part for word, part in parts.items()}
    if settings["quant_method"] == "fp8":
        return Fp8Dequantize(None).convert(parts | {"weight$": parts["weight"]})["weight"]
    if settings["quant_method"] == "awq":
        return awq.dequantize_gemm(**parts, bits=4, group_size=settings["group_size"]).T
    if settings["quant_method"] == "gptq":
        columns, rows = len(parts["g_idx"]), parts["scales"].shape[1]
        layer = _gptq_layer(settings, columns, rows, torch.float32)
        layer.load_state_dict(parts)
        return layer(torch.eye(columns)).T
    compressor, scheme = _compressor(settings)
    if "weight_g_idx" in parts:
        return compressor().decompress_weight(parts, scheme.weights)
    return compressor.decompress(parts, scheme)["weight"]


def typed(tensor):
    """As tiny.write_weights() takes it."""
    stored = tensor.contiguous().view(torch.uint8).numpy()
    return tiny.Typed(TYPE_NAMES[tensor.dtype], stored.view(np.dtype(f"<u{tensor.element_size()}")))
