"""Packs and unpacks matrices with each format's own library, for record_references.py.

Needs the LIBRARIES below. Install all but compressed-tensors with `--no-deps`, or they replace torch and
transformers. For FP8 in blocks, the library is transformers.

compressed-tensors has dropped activation order. Record the kind that has it apart from the others, with
version 0.10.2 on PYTHONPATH.
"""

import functools
import importlib
import importlib.metadata
import importlib.util
import sys
import unittest.mock

import numpy as np
import torch
from auto_round.export.export_to_awq import utils as auto_round_awq
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tiny
import tiny_quantised

LIBRARIES = ["autoawq", "auto-gptq", "auto-round", "compressed-tensors", "nvidia-modelopt"]
VERSIONS = {name: importlib.metadata.version(name) for name in LIBRARIES}
TYPE_NAMES = {
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.uint8: "U8",
    torch.int8: "I8",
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
torch.jit.script = lambda function: function  # PyTorch has dropped it, and ModelOpt still asks for it
modelopt = importlib.import_module("modelopt.torch.quantization.qtensor")


def _compressor(settings):
    scheme = QuantizationConfig.model_validate(settings).config_groups["group_0"]
    return BaseCompressor.get_value_from_registry(settings["format"]), scheme


def _gptq_layer(settings, columns, rows, dtype):
    module = ordered_gptq if settings["desc_act"] else gptq
    return module.QuantLinear(4, settings["group_size"], columns, rows, bias=False, weight_dtype=dtype)


def _auto_round_layer(settings, columns, rows):
    module = qlinear_torch_zp if tiny_quantised.packing_of(settings) == "gptq" else qlinear_torch
    return module.QuantLinear(settings["bits"], settings["group_size"], columns, rows, bias=False)


def _linear(weight):
    linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
    linear.weight.data = weight
    return linear


def _pack_integers(settings, codes, scales, zeros, order, dtype):
    """The libraries take real weights, and round them to the codes again."""
    rows, columns = codes.shape
    group = tiny_quantised.scheme_of(settings)["group_size"] or columns
    groups = torch.from_numpy(tiny_quantised.groups_of(order, columns, group)).int()
    weight = (codes - zeros[:, groups]) * scales[:, groups]
    if settings["quant_method"] == "awq":
        module = awq if settings["zero_point"] else auto_round_awq
        layer = module.WQLinear_GEMM.from_linear(_linear(weight), 4, group, scales=scales.T, zeros=zeros.T)
        return layer.state_dict()
    if settings["quant_method"] == "auto-round":
        layer = _auto_round_layer(settings, columns, rows)
        layer.device = "cpu"
        layer.pack(_linear(weight), scales, zeros)
        return layer.state_dict()
    if settings["quant_method"] == "gptq":
        layer = _gptq_layer(settings, columns, rows, torch.float16)
        layer.pack(_linear(weight.half()), scales, zeros, groups)
        return layer.state_dict()
    compressor, scheme = _compressor(settings)
    signed = (zeros - 2 ** (scheme.weights.num_bits - 1)).to(torch.int8)
    state = {"weight": weight, "weight_scale": scales.to(dtype), "weight_zero_point": signed}
    if order is None:
        return compressor.compress(state, scheme)
    packed = compressor().compress_weight(weight, scales, scheme.weights, signed, groups)
    return packed | {"weight_scale": state["weight_scale"], "weight_g_idx": groups}


def _pack_fp4(settings, matrix):
    if settings["quant_method"] == "mxfp4":  # transformers can pack these only on a GPU
        parts = _pack_fp4(
            tiny_quantised.compressed(packing="mxfp4-pack-quantized", **tiny_quantised.MXFP4), matrix
        )
        exponents = parts["weight_scale"].reshape(matrix.experts, -1, matrix.scales.shape[1])
        return {"_blocks": parts["weight_packed"].reshape(*exponents.shape, 16), "_scales": exponents}
    scales, levels = torch.from_numpy(matrix.scales), torch.from_numpy(tiny_quantised.E2M1[matrix.codes])
    weight = levels * scales.repeat_interleave(levels.shape[1] // scales.shape[1], 1)
    state = {"weight": weight, "weight_scale": scales}
    if matrix.global_scale is not None:
        whole = torch.from_numpy(matrix.global_scale)
        if settings["quant_method"] == "modelopt":
            parts = modelopt.NVFP4QTensor.quantize(
                weight * whole, 16, scales.to(torch.float8_e4m3fn), whole[0]
            )
            return {"weight": parts[0]._quantized_data, "weight_scale": parts[1], "weight_scale_2": parts[2]}
        state |= {"weight": weight / whole, "weight_global_scale": whole}
    compressor, scheme = _compressor(settings)
    return compressor.compress(state, scheme)


def _unpack_modelopt(parts):
    elements, scales = parts["weight"], parts["weight_scale"]
    if "weight_scale_2" not in parts:
        return modelopt.FP8QTensor(elements.shape, torch.float32, elements).dequantize(scale=scales)
    packed = modelopt.NVFP4QTensor((len(elements), 2 * elements.shape[1]), torch.float32, elements)
    return packed.dequantize(scale=scales, double_scale=parts["weight_scale_2"], block_sizes={-1: 16})


def _unpack_compressed_fp4(compressor, scheme, parts):
    """The library would round to bf16, which holds an element times its block's scale, but no more."""
    module = importlib.import_module("compressed_tensors.compressors.nvfp4.base")
    in_f32 = functools.partial(module.unpack_fp4_from_uint8, dtype=torch.float32)
    with unittest.mock.patch.object(module, "unpack_fp4_from_uint8", in_f32):
        return compressor.decompress(parts, scheme)["weight"]


def pack(settings, matrix, dtype):
    """What the library saves for a tiny_quantised.Matrix, by the last word of the name."""
    codes, scales = torch.from_numpy(matrix.codes), torch.from_numpy(matrix.scales)
    if tiny_quantised.type_of(settings).endswith("fp4"):
        return _pack_fp4(settings, matrix)
    if tiny_quantised.type_of(settings) != "fp8":
        zeros = torch.from_numpy(matrix.zeros).float()
        return _pack_integers(settings, codes.float(), scales, zeros, matrix.order, dtype)
    elements = codes.view(torch.float8_e4m3fn)
    if settings["quant_method"] == "modelopt":
        packed, scale = modelopt.FP8QTensor.quantize(elements.float() * scales, scales.reshape(()))
        return {"weight": packed._quantized_data, "weight_scale": scale}
    if settings["quant_method"] == "fp8":
        return {"weight": elements, "weight_scale_inv": scales}
    compressor, scheme = _compressor(settings)
    return compressor.compress(
        {"weight": elements.float() * scales, "weight_scale": scales.to(dtype)}, scheme
    )


def unpack(settings, parts):
    """The weights that the library reads from them. Scales are widened first, so that no product rounds."""
    if settings["quant_method"] == "mxfp4":
        return convert_moe_packed_tensors(parts["_blocks"], parts["_scales"], dtype=torch.float32)
    parts = {word: part.float() if "scale" in word else part for word, part in parts.items()}
    if settings["quant_method"] == "fp8":
        return Fp8Dequantize(None).convert(parts | {"weight$": parts["weight"]})["weight"]
    if settings["quant_method"] == "modelopt":
        return _unpack_modelopt(parts)
    if settings["quant_method"] == "auto-round":
        columns = len(parts["qweight"]) * 32 // settings["bits"]
        layer = _auto_round_layer(settings, columns, parts["scales"].shape[1]).float()
        layer.load_state_dict(parts)
        return layer(torch.eye(columns)).T
    if settings["quant_method"] == "awq":
        return awq.dequantize_gemm(**parts, bits=4, group_size=settings["group_size"]).T
    if settings["quant_method"] == "gptq":
        columns, rows = len(parts["g_idx"]), parts["scales"].shape[1]
        layer = _gptq_layer(settings, columns, rows, torch.float32)
        layer.load_state_dict(parts)
        return layer(torch.eye(columns)).T
    compressor, scheme = _compressor(settings)
    if tiny_quantised.type_of(settings).endswith("fp4"):
        return _unpack_compressed_fp4(compressor, scheme, parts)
    if "weight_g_idx" in parts:
        return compressor().decompress_weight(parts, scheme.weights)
    return compressor.decompress(parts, scheme)["weight"]


def typed(tensor):
    """As tiny.write_weights() takes it."""
    stored = tensor.contiguous().reshape(-1).view(torch.uint8).numpy()
    values = stored.view(np.dtype(f"<u{tensor.element_size()}")).reshape(tensor.shape)
    return tiny.Typed(TYPE_NAMES[tensor.dtype], values)
