#!/usr/bin/env python3
"""Measures what drafts cost on the first GPU, with Qwen3.5-27B's shape in FP8 and seeded drafters.

Seeded drafts are hardly ever accepted. So where they are forced, a token takes one whole round; and where
they are not, the rate shows what it costs to find that out. Missing folders are written into --folder.
"""

import argparse
import json
import os
import pathlib
import subprocess
import unittest.mock

import checkpoint_layout as layout
import drafter_layout
import make_checkpoint
import serving

ROOT = pathlib.Path(__file__).resolve().parent.parent
DFLASH2: layout.Config = {
    "architectures": ["DFlash2DraftModel"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 5,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 248320,
    "rope_theta": 10000000,
    "use_sliding_window": True,
    "sliding_window": 2048,
    "layer_types": ["sliding_attention"] * 5,
    "is_causal": False,
    "dflash_config": {
        "block_size": 8,
        "mask_token_id": 248070,
        "target_layer_ids": [5, 19, 33, 47, 61],
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    },
}


def with_head(model: pathlib.Path, folder: pathlib.Path) -> pathlib.Path:
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["mtp_num_hidden_layers"] = 1
    make_checkpoint.extend(model, folder, config, drafter_layout.mtp(config))
    return folder


def write_dflash2(folder: pathlib.Path) -> pathlib.Path:
    if not (folder / "config.json").exists():
        folder.mkdir(exist_ok=True)
        make_checkpoint.write_unquantised(
            folder / "model.safetensors", DFLASH2, drafter_layout.dflash(DFLASH2)
        )
        (folder / "config.json").write_text(json.dumps(DFLASH2))
    return folder


def rates(tpd: pathlib.Path, settings: dict[str, object], streams: list[int]) -> list[float]:
    """Of each stream, in tokens a second."""
    with serving.serve(tpd, devices="cuda:0", **settings) as daemon:
        bench = [str(tpd), "bench", "--json", "--url", daemon.url, "--temperature=0", "--input-tokens=128"]
        runs = [
            [*bench, "--output-tokens=384", f"--streams={n}", f"--requests={n}", f"--seed={n}"]
            for n in streams
        ]
        return [json.loads(subprocess.check_output(run))["stream_tokens_per_s"] for run in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=pathlib.Path, default=ROOT / "build" / "checkpoints")
    parser.add_argument("--tpd", type=pathlib.Path, default=ROOT / "build" / "tpd")
    parser.add_argument("--streams", type=int, nargs="*", default=[8, 64], help="beside one")
    arguments = parser.parse_args()
    streams = [1, *arguments.streams]
    plain = make_checkpoint.write(arguments.folder / "qwen3.5-27b-fp8", "qwen3.5-27b-fp8")
    model = with_head(plain, arguments.folder / "qwen3.5-27b-mtp")
    drafters: dict[str, dict[str, object]] = {
        "3 MTP drafts": {"speculation.method": "mtp"},
        "7 DFlash2 drafts": {"speculation.model": write_dflash2(arguments.folder / "qwen3.5-27b-dflash2")},
    }
    off = rates(arguments.tpd, {"model": model, "speculation.method": "off"}, streams)
    for name, settings in drafters.items():
        with unittest.mock.patch.dict(os.environ, TPD_SPECULATION="always"):
            (forced,) = rates(arguments.tpd, {"model": model} | settings, [1])
        free = rates(arguments.tpd, {"model": model} | settings, streams)
        kept = ", ".join(
            f"{n}: {rate / without:.1%}" for n, rate, without in zip(streams, free, off, strict=True)
        )
        print(f"{name}: a round takes {off[0] / forced:.2f} steps; streams keep {kept}", flush=True)


if __name__ == "__main__":
    main()
