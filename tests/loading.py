"""Plans and loads one rank's weights with tool_load, and reads them back as tensor.h lays them out."""

import json
import os
import re
import subprocess

import numpy as np

import checkpoint_layout
import harness
import tiny
import tiny_quantised

LOAD = harness.BUILD / "tests" / "model" / "tool_load"


def write_packed(folder, config, chosen, quantise, damage=None):
    """Writes noise, but for the keys that match `chosen`, for which quantise(key, shape) gives the parts and
    their values. Returns the values by module, without the first layer's prefix."""
    tensors, values = {}, {}
    for key, shape in (item for shard in checkpoint_layout.shards(config) for item in shard.items()):
        if re.search(chosen, key):
            parts, weight = quantise(key, shape)
            tensors |= {key.removesuffix("weight") + word: part for word, part in parts.items()}
        else:
            weight = tensors[key] = tiny.noise(key, *shape)
        values[key.split("layers.0.")[-1].removesuffix(".weight")] = weight
    if damage:
        damage(tensors, config)
    tiny.write_folder(folder, config, tensors, "float32")
    return values


def run(folder, rank, ranks, dtype, *output):
    command = [LOAD, folder, str(rank), str(ranks), dtype, *output]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def plan(folder, rank=0, ranks=1, dtype="bf16", *output):
    result = run(folder, rank, ranks, dtype, *output)
    assert result.returncode == 0, result.stderr
    return {key: value for line in result.stdout.splitlines() for key, value in json.loads(line).items()}


def fp8_values(codes):
    """In f16, a 256th of a number has the exponent that the number has in e4m3."""
    return ((codes.astype("<u2") & 0x80) << 8 | (codes.astype("<u2") & 0x7F) << 7).view("<f2").astype(
        "<f4"
    ) * 256


def load(folder, rank=0, ranks=1, dtype="f32"):
    """The tool's report, and a function from a weight's name to its matrix, scales applied."""
    report, block = plan(folder, rank, ranks, dtype, folder / "block"), (folder / "block").read_bytes()
    assert all(offset % 256 == 0 and scales % 256 == 0 for offset, *_, scales in report["weights"].values())
    assert 0 <= len(block) - report["loaded"] < 256

    def matrix(weight):
        offset, rows, columns, type_name, group, scales_offset = report["weights"][weight]

        def array(layout, width, start=offset):
            return np.frombuffer(block, layout, rows * width, start).reshape(rows, width)

        if group == 0:
            return array({"f32": "<f4", "f16": "<f2"}[type_name], columns)
        codes = array("u1", columns if type_name.endswith("8") else columns // 2)
        if type_name.endswith("4"):
            codes = np.stack([codes & 15, codes >> 4], axis=2).reshape(rows, columns)
        if type_name.endswith("fp4"):
            scales = array("u1", -(-columns // group) * 4, scales_offset).repeat(group // 4, axis=1)[
                :, :columns
            ]
            if type_name == "mxfp4":
                return np.ldexp(tiny_quantised.E2M1[codes], scales.astype(int) - 127)
            return tiny_quantised.E2M1[codes] * (
                fp8_values(scales) * array("<f4", 1, report["row_scales"][weight])
            )
        scales = array("<u4", columns // group, scales_offset).repeat(group, axis=1)
        if type_name == "fp8":
            return fp8_values(codes) * scales.view("<f4")
        zeros = scales & {"int4": 31, "int8": 255}[type_name]
        return (codes.astype("<f4") - zeros) * (scales - zeros).view("<f4")

    return report, matrix


def refusal(folder, ranks=1):
    result = run(folder, 0, ranks, "f32", folder / "block")
    assert result.returncode == os.EX_CONFIG, result
    return result.stderr


def padded_rows(matrix, rank, size):
    own = matrix[rank * size : (rank + 1) * size]
    return np.pad(own, [(0, size - len(own)), (0, 0)])
