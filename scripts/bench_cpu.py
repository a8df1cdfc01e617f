#!/usr/bin/env python3
"""Compares tpd with llama.cpp on the CPU, with the same bf16 weights and threads. Needs the gguf package.

The two take turns, and each one's best round counts. tpd is measured through HTTP with `tpd bench`, so its
figures include sampling and serving; llama-bench's are of the model alone. The ratio depends on the
instruction sets that llama.cpp was built for: conda-forge's build 9222 has no AVX in its own kernels.
"""

import argparse
import dataclasses
import importlib
import json
import os
import pathlib
import subprocess
import tempfile
from typing import Any

import serving

ROOT = pathlib.Path(__file__).resolve().parent.parent
PREFILL_TOKENS = 512
DECODE_TOKENS = 128
DECODE_DEPTH = 128  # the context that decoding starts from


@dataclasses.dataclass
class Rates:
    """In tokens a second."""

    prefill: float
    decode: float


def write_gguf(folder: pathlib.Path, path: pathlib.Path) -> None:
    """Converts a Llama checkpoint of one bf16 file, for timing only.

    llama-bench feeds random ids and reads no text, so the tokenizer is left out, and the rows of queries and
    keys are not put in the order that llama.cpp's RoPE expects.
    """
    gguf, numpy = (importlib.import_module(name) for name in ("gguf", "numpy"))
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] != "llama" or not (folder / "model.safetensors").exists():
        raise SystemExit(f"{folder} is not a Llama checkpoint with a single model.safetensors")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    with (folder / "model.safetensors").open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = memoryview(file.read())
    entries.pop("__metadata__", None)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for stored_name, entry in entries.items():
        if entry["dtype"] != "BF16":
            raise SystemExit(f"{stored_name} is {entry['dtype']}, not BF16")
        name = names.get_name(stored_name, try_suffixes=[".weight"])
        halves = numpy.frombuffer(data[slice(*entry["data_offsets"])], "<u2").reshape(entry["shape"])
        if halves.ndim == 1:  # both programs hold norms in f32
            writer.add_tensor(name, (halves.astype("<u4") << 16).view("<f4"))
        else:
            writer.add_tensor(name, halves, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure_llama(program: pathlib.Path, model: pathlib.Path, threads: int) -> Rates:
    def rate(prompt: int, generated: int, depth: int) -> float:
        sizes = {"threads": threads, "n-prompt": prompt, "n-gen": generated, "n-depth": depth}
        flags = [word for name, value in sizes.items() for word in (f"--{name}", str(value))]
        command = [str(program), "--model", str(model), "--n-gpu-layers", "0", "--repetitions", "1", *flags]
        command += ["--no-warmup", "--mmap", "0", "--output", "json"]  # read in whole, it starts warm
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            raise SystemExit(f"llama-bench failed:\n{result.stderr}")
        return float(json.loads(result.stdout)[0]["avg_ts"])

    return Rates(prefill=rate(PREFILL_TOKENS, 0, 0), decode=rate(0, DECODE_TOKENS, DECODE_DEPTH))


def measure_tpd(tpd: pathlib.Path, url: str) -> Rates:
    def bench(input_tokens: int, output_tokens: int) -> Any:
        sizes = [f"--input-tokens={input_tokens}", f"--output-tokens={output_tokens}", "--requests=1"]
        command = [str(tpd), "bench", "--json", "--url", url, "--temperature=0", *sizes]
        return json.loads(subprocess.check_output(command))

    return Rates(
        prefill=PREFILL_TOKENS / bench(PREFILL_TOKENS, 1)["seconds"],
        decode=bench(DECODE_DEPTH, DECODE_TOKENS + 1)["stream_tokens_per_s"],  # the prefill gives the first
    )


def report(label: str, ours: list[Rates], theirs: list[Rates]) -> None:
    for work in ("prefill", "decode"):
        tpd, llama = (max(getattr(rates, work) for rates in side) for side in (ours, theirs))
        print(f"{label}, {work}: tpd {tpd:.1f} tokens/s, llama.cpp {llama:.1f}, ratio {tpd / llama:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=pathlib.Path, help="the path of llama-bench")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--threads", type=int, nargs="+", default=[len(os.sched_getaffinity(0))])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--build", type=pathlib.Path, default=ROOT / "build")
    arguments = parser.parse_args()
    tpd, model = arguments.build / "tpd", pathlib.Path(arguments.model)
    if not model.is_dir():
        model = pathlib.Path(subprocess.check_output([tpd, "pull", arguments.model], text=True).strip())

    with tempfile.TemporaryDirectory() as temporary:
        folder = pathlib.Path(temporary)
        write_gguf(model, folder / "model.gguf")
        for threads in arguments.threads:
            ours, theirs = [], []
            settings = {"cpu_threads": threads, "prefix_cache": "false", "state_dir": folder / "state"}
            settings["speculation.method"] = "off"  # as in llama-bench
            with serving.serve(tpd, model=model, devices="cpu", **settings) as daemon:
                for _ in range(arguments.rounds):
                    ours.append(measure_tpd(tpd, daemon.url))
                    theirs.append(measure_llama(arguments.llama_bench, folder / "model.gguf", threads))
            report("1 thread" if threads == 1 else f"{threads} threads", ours, theirs)


if __name__ == "__main__":
    main()
