"""Records what each drafter computes, in f32 PyTorch, so that the tests need none.

    PYTHONPATH=tests:scripts python tests/speculation/record_drafters.py

The assistant is transformers' own. It has no class for the others, which are written after vLLM's
qwen3_5_mtp.py, qwen3_dflash.py and qwen3_dflash2.py, and the DFlash authors' model.py: whole texts at once,
with no cache.
"""

import copy
import json
import pathlib
import tempfile

import safetensors.torch
import torch
import transformers
from torch.nn.functional import linear, scaled_dot_product_attention, silu
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

import tiny_drafters
from drafting import CASES, CONTINUATION, LOGIT_STRIDE, PROMPT, REFERENCES

MTP_DRAFTS = 3
ASSISTANT_DRAFTS = 7


def rms_norm(rows, weight, epsilon):
    return rows * (rows.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight


def read_tensors(folder):
    return {name: t.float() for name, t in safetensors.torch.load_file(folder / "model.safetensors").items()}


class Mtp:
    def __init__(self, model, tensors):
        self.model, self.tensors, self.layer = model, tensors, copy.deepcopy(model.model.layers[1])
        own = {name.removeprefix("mtp.layers.0."): t for name, t in tensors.items() if "mtp.layers." in name}
        if experts := sum(".experts." in name for name in own) // 3:
            gate, up, down = (
                torch.stack([own.pop(f"mlp.experts.{i}.{word}_proj.weight") for i in range(experts)])
                for word in ("gate", "up", "down")
            )
            own |= {"mlp.experts.gate_up_proj": torch.cat([gate, up], 1), "mlp.experts.down_proj": down}
        self.layer.load_state_dict(own)

    def norm(self, name, rows):
        return rms_norm(rows, 1 + self.tensors[f"mtp.{name}.weight"], self.model.config.rms_norm_eps)

    def last_row(self, next_tokens, hidden):
        embedded = self.norm(
            "pre_fc_norm_embedding", self.model.model.embed_tokens(torch.tensor(next_tokens))
        )
        joined = torch.cat([embedded, self.norm("pre_fc_norm_hidden", hidden)], -1)
        rows, count = linear(joined, self.tensors["mtp.fc.weight"])[None], len(next_tokens)
        turns = self.model.model.rotary_emb(rows, torch.arange(count).expand(3, 1, count))
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        return self.norm("norm", self.layer(rows, position_embeddings=turns, attention_mask=mask)[0, -1:])

    def propose(self, tokens):
        hidden = self.model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[0]
        drafts, logits = [], []
        for _ in range(MTP_DRAFTS):
            row = self.last_row(tokens[1:] + drafts, hidden)
            hidden = torch.cat([hidden, row])
            logits.append(self.model.lm_head(row[0]))
            drafts.append(int(logits[-1].argmax()))
        return drafts, logits


class DFlash:
    def __init__(self, model, config, tensors):
        self.model, self.config, self.own, self.tensors = model, config, config["dflash_config"], tensors

    def norm(self, name, rows):
        return rms_norm(rows, self.tensors[f"{name}.weight"], self.config["rms_norm_eps"])

    def project(self, name, rows):
        return linear(rows, self.tensors[f"{name}.weight"])

    def heads(self, name, rows):
        return self.project(name, rows).unflatten(-1, (-1, self.config["head_dim"])).transpose(0, 1)

    def turn(self, heads, positions):
        half = self.config["head_dim"] // 2
        angles = positions[:, None] * self.config["rope_theta"] ** (-torch.arange(half) / half)
        turned = torch.complex(heads[..., :half], heads[..., half:]) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag], -1)

    def visible(self, layer, queries, keys):
        slides = self.config.get("layer_types", ["full"] * (layer + 1))[layer] == "sliding_attention"
        behind = queries[:, None] - keys
        within = (
            behind < self.config["sliding_window"] if slides else torch.ones_like(behind, dtype=torch.bool)
        )
        return within & (behind >= 0) if self.config.get("is_causal", slides) else within

    def attend(self, layer, rows, context):
        name, both = f"layers.{layer}.self_attn", torch.cat([context, rows])
        positions = torch.arange(len(both))
        own = positions[len(context) :]
        queries = self.turn(self.norm(f"{name}.q_norm", self.heads(f"{name}.q_proj", rows)), own)
        keys = self.turn(self.norm(f"{name}.k_norm", self.heads(f"{name}.k_proj", both)), positions)
        values, mask = self.heads(f"{name}.v_proj", both), self.visible(layer, own, positions)
        attended = scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True)
        return self.project(f"{name}.o_proj", attended.transpose(0, 1).flatten(1))

    def feed_forward(self, layer, rows, _):
        name = f"layers.{layer}.mlp"
        gated = silu(self.project(f"{name}.gate_proj", rows)) * self.project(f"{name}.up_proj", rows)
        return self.project(f"{name}.down_proj", gated)

    def half(self, layer, norm, convolution, run, rows, context):
        normed, name = self.norm(f"layers.{layer}.{norm}", rows), f"layers.{layer}.{convolution}"
        if "conv_kernel_size" not in self.own:
            return run(layer, normed, context)
        taps = self.own["conv_kernel_size"]
        varying = self.project(f"{name}.kernel_projection", normed).unflatten(-1, (2, taps, -1))
        weights = self.tensors[f"{name}.base_kernel"] + varying.repeat_interleave(
            self.own["conv_group_size"], -1
        )

        def convolve(side, values):
            padded = torch.cat([values.new_zeros(taps, values.shape[1]), values])
            return sum(weights[:, side, tap] * padded[taps - tap :][: len(values)] for tap in range(taps))

        return convolve(1, run(layer, convolve(0, normed), context))

    def select(self, token, rows, logits):
        for context, row in zip(
            self.project("candidate_selector.hidden_projection", rows), logits, strict=True
        ):
            best = row.topk(self.own["selector_top_k"])
            before = self.tensors["candidate_selector.predecessor_codebook"][token] * context
            scores = (
                best.values + self.tensors["candidate_selector.successor_codebook"][best.indices] @ before
            )
            yield (token := int(best.indices[scores.argmax()]))

    def propose(self, tokens):
        states = self.model(
            torch.tensor([tokens[:-1]]), use_cache=False, output_hidden_states=True
        ).hidden_states
        tapped = torch.cat([states[layer + 1][0] for layer in self.own["target_layer_ids"]], -1)
        context = self.norm("hidden_norm", self.project("fc", tapped))
        masks = [self.own["mask_token_id"]] * ((self.config | self.own)["block_size"] - 1)
        rows = self.model.model.embed_tokens(torch.tensor([tokens[-1], *masks]))
        for layer in range(self.config["num_hidden_layers"]):
            rows = rows + self.half(layer, "input_layernorm", "attention_conv", self.attend, rows, context)
            rows = rows + self.half(
                layer, "post_attention_layernorm", "mlp_conv", self.feed_forward, rows, context
            )
        rows = self.norm("norm", rows[1:])
        logits = self.model.lm_head(rows)
        selects = "selector_rank" in self.own
        return list(self.select(tokens[-1], rows, logits)) if selects else logits.argmax(-1).tolist(), logits


class Assistant:
    """transformers' candidate generator, after a step of one row."""

    def __init__(self, model, folder):
        self.model, self.assistant = model, load(folder)
        self.assistant.generation_config.num_assistant_tokens = ASSISTANT_DRAFTS

    def propose(self, tokens):
        ids = torch.tensor([tokens])
        cache = self.model(ids[:, :-2], use_cache=True).past_key_values
        outputs = self.model(
            ids[:, -2:-1], past_key_values=cache, output_hidden_states=True, return_shared_kv_states=True
        )
        generator = SinglePositionMultiTokenCandidateGenerator(
            self.assistant, self.model.get_input_embeddings(), transformers.GenerationConfig(max_length=1000)
        )
        candidates, logits = generator.get_candidates(ids, {}, outputs, False, 0)
        return candidates[0, len(tokens) :].tolist(), logits[0]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


@torch.no_grad()
def record(root, target, name):
    folder = tiny_drafters.write_target(root / "model", target)
    model = load(folder)
    if name == "mtp":
        drafter = Mtp(model, read_tensors(folder))
    elif "assistant" in name:
        embedding = model.get_input_embeddings()  # whose scale was rounded to the weights' type in training
        embedding.embed_scale = embedding.embed_scale.bfloat16().float()
        drafter = Assistant(model, tiny_drafters.write_drafter(root / "drafter", name))
    else:
        tensors = read_tensors(tiny_drafters.write_drafter(root / "drafter", name))
        drafter = DFlash(model, tiny_drafters.DRAFTERS[name], tensors)

    tokens, rounds = list(PROMPT), {}
    for _ in range(CONTINUATION):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
        drafts, logits = drafter.propose(tokens)
        rounds[len(tokens)] = {
            "drafts": drafts,
            "logits": [[round(value, 4) for value in row[::LOGIT_STRIDE].tolist()] for row in logits],
        }
    return {
        "recorded_with": f"transformers {transformers.__version__}, torch {torch.__version__}",
        "continuation": tokens[len(PROMPT) :],
        "rounds": rounds,
    }


if __name__ == "__main__":
    for case in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            recorded = record(pathlib.Path(scratch), *case)
        (REFERENCES / f"{'-'.join(case)}.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")
