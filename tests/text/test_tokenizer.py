"""Token ids and decoded text, against the `tokenizers` library: small tokenizers made here, and real ones."""

import collections
import functools
import itertools
import json
import lzma
import random
import shutil
import subprocess

import pytest
import tokenizers

import harness

pytestmark = pytest.mark.one_thread

TOOL = harness.BUILD / "tests" / "text" / "tool_tokenizer"

# ---- Texts

TEXTS = [
    "",
    "The river had risen overnight, and by six o'clock they'd moved the boats. It's fine; WE'LL SEE.",
    "In 1987, 3,141,592 visitors paid $12.50 each (up 0.7%)... or was it  1234567890123?",
    'int main(void) {\n\tfor (size_t i = 0; i < n; i++)\n\t\tprintf("%zu\\n", a[i] >> 2);\n}\n',
    "def area(r):\r\n    return 3.14 * r ** 2  # m²\r\n\r\n\r\n        x_y = {'k': [1,2]}\r\n",
    "https://example.org/a/b?q=1&r=%20#top /usr/lib//x.so\n/\n user@example.org camelCaseHTTPName",
    "Größere Übungen à côté: ¿qué pasó? Zażółć gęślą. İstanbul'ſ Tiếng Việt",
    "Съешь ещё этих булок. Γειά σου, κόσμε! Բարեւ գամარჯობა",
    "今天天气很好，我们去公园吧。東京は晴れ、カタカナﾊﾝｶｸ。안녕하세요 𠮷野家",
    "مرحبًا بالعالم ١٢٣ שָׁלוֹם \u200fعربي\u200e",
    "नमस्ते दुनिया १२३ \u0958 தமிழ் বাংলা สวัสดีครับ ሰላም བོད",
    "😀👩\u200d👩\u200d👧 🇳🇿 ✌\ufe0f👍🏽 1\ufe0f\u20e3 ∑√∞ ½ Ⅻ ① ﬁ ™ \ufdfa",
    "e\u0301 a\u0323\u0302 a\u0302\u0323 \u0301 \u212b \u1112\u1161\u11ab \uac00\u11a7 =\u0338",
    " leading", "  two", "trailing  ", " ", "\n", " \n \n\t \n  x", "▁marked ▁ text▁",
    "a\u00a0b\u2003 c\u3000\u3000d\u2028e\u0085f\x0b\x0cg\x1c\x1fh\u200b\ufeffi",
    "a\u180e\u180eb \u180e c\u180e\n \u180e",
    "nul\x00 and \x7f\x1b[0m \ufffd\uffff\U0010ffff\ue000\u00ad",
    "<0x41> <s <|im_start <|eot_id Ġ Ċ",
    "a" * 300 + " " * 300 + "\n" * 70 + "=" * 200 + "ab" * 100,
]  # fmt: skip

# Nothing newer than Unicode 14, where PCRE2's tables may stop.
BLOCKS = [
    (0x0000, 0x036F), (0x0370, 0x052F), (0x0590, 0x06FF), (0x0900, 0x097F), (0x0E00, 0x0E7F),
    (0x1100, 0x11FF), (0x1E00, 0x206F), (0x2150, 0x218B), (0x3000, 0x30FF), (0x4E00, 0x9FA5),
    (0xAC00, 0xD7A3), (0xFF00, 0xFFEF), (0x1F300, 0x1F64F),
]  # fmt: skip
FRAGMENTS = [*"  \n\n\r\t.,-/'019aeAZ_▁", "  ", "'s", "'LL", "the", " the", "ing", "\u0301", "\u180e", "\xa0"]


def texts_for(library):
    """The fixed texts, each added token in several settings, and seeded random mixtures."""
    added = [token.content for token in library.added_tokens.values()]
    added = added[:12] + added[12:][-4:]
    settings = ["{0}", "{0}{0}", "a{0}b", "a {0} b", " \n{0}\t x", "{0}user\nhi{0}\n"]
    texts = TEXTS + [setting.format(token) for token in added for setting in settings]
    generator = random.Random(1)
    for _ in range(600):
        block = generator.choice(BLOCKS)
        pool = [chr(generator.randint(*block)) for _ in range(20)] + FRAGMENTS + added[:8]
        texts.append("".join(generator.choices(pool, k=generator.randint(1, 40))))
    return texts


# ---- Small tokenizers


def byte_alphabet():
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {byte: chr(byte) for byte in printable} | {byte: chr(256 + i) for i, byte in enumerate(others)}


@functools.cache
def learn_merges(text, count):
    """Plain BPE training. It ignores word boundaries, so that a wrong cut between words changes the ids."""
    symbols, merges = list(text), []
    for _ in range(count):
        pair = collections.Counter(itertools.pairwise(symbols)).most_common(1)[0][0]
        merges.append(list(pair))
        merged = []
        for symbol in symbols:
            if merged and (merged[-1], symbol) == pair:
                merged[-1] += symbol
            else:
                merged.append(symbol)
        symbols = merged
    return merges


def bpe(alphabet, spell, **options):
    sample = "".join(TEXTS[:7] + random.Random(2).choices(FRAGMENTS, k=2000)) + "a" * 300 + " " * 300
    merges = learn_merges(spell(sample), 250)
    tokens = dict.fromkeys([*alphabet, *spell(sample), *("".join(pair) for pair in merges), spell(" river")])
    return {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges} | options


def added_token(content, **flags):
    defaults = {"special": True, "normalized": False, "lstrip": False, "rstrip": False, "single_word": False}
    return {"content": content} | defaults | flags


def document(model, added, **sections):
    next_id = itertools.count(len(model["vocab"]))
    added = [token | {"id": model["vocab"].get(token["content"]) or next(next_id)} for token in added]
    absent = dict.fromkeys(["truncation", "padding", "normalizer", "pre_tokenizer", "post_processor"])
    return {"version": "1.0", "added_tokens": added, "model": model} | absent | sections


def byte_level_step(**options):
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    } | options


def byte_level(*steps, last=None, added=(), options=None, **sections):
    alphabet = byte_alphabet()
    model = bpe(alphabet.values(), lambda text: "".join(map(alphabet.get, text.encode())), **options or {})
    pre_tokenizer = {"type": "Sequence", "pretokenizers": [*steps, byte_level_step(**last or {})]}
    added = [added_token("<|end|>"), *added]
    return document(model, added, pre_tokenizer=pre_tokenizer, decoder=byte_level_step(), **sections)


def split(pattern, behavior="Isolated", invert=False, kind="Regex"):
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": invert}


def replace(old, new, kind="String"):
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def metaspace(scheme, splits):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": splits}


def template(*items):
    ids = {"<s>": 1, "</s>": 2}
    single = [{"SpecialToken" if item in ids else "Sequence": {"id": item, "type_id": 0}} for item in items]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {name: {"id": name, "ids": [id], "tokens": [name]} for name, id in ids.items()},
    }


def sentencepiece(added=(), options=None, **sections):
    alphabet = ["<pad>", "<s>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True} | (options or {})
    model = bpe(alphabet, lambda text: text.replace(" ", "▁"), **options)
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    decoders = [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]
    defaults = {"decoder": {"type": "Sequence", "decoders": decoders}, "post_processor": template("<s>", "A")}
    return document(model, [added_token("<s>"), added_token("</s>"), *added], **defaults | sections)


PREPEND = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]}
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORDS = (  # Mistral Nemo's
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
CASED_WORDS_WITH_ENDINGS = (  # gpt-oss's
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+{ENDING}|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*{ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FLAGGED = [
    added_token("<left>", lstrip=True),
    added_token("<right>", rstrip=True),
    added_token("<both>", lstrip=True, rstrip=True),
    added_token("alone", single_word=True, special=False),
    added_token("<|end|>more", special=False),
    added_token("[fine]", normalized=True, special=False),
]
BEHAVIORS = ["Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"]

SMALL = {
    "gpt2": lambda: byte_level(last={"use_regex": True}),
    "prefix-space": lambda: byte_level(last={"use_regex": True, "add_prefix_space": True}),
    "digits": lambda: byte_level({"type": "Digits", "individual_digits": True}, last={"use_regex": True}),
    "numbers": lambda: byte_level({"type": "Digits", "individual_digits": False}),
    "punctuation": lambda: byte_level({"type": "Punctuation", "behavior": "Contiguous"}),
    "ignore-merges": lambda: byte_level(split(WORDS), options={"ignore_merges": True}),
    "nemo": lambda: byte_level(split(CASED_WORDS), options={"ignore_merges": True}),
    "gpt-oss": lambda: byte_level(split(CASED_WORDS_WITH_ENDINGS), options={"ignore_merges": True}),
    "literal": lambda: byte_level(split(".", "MergedWithPrevious", kind="String")),
    "inverted": lambda: byte_level(split(r"\p{L}+|\s", "Removed", invert=True)),
    "replace": lambda: byte_level(split(WORDS), normalizer=replace(" {2,}", " ", "Regex")),
    "added-flags": lambda: byte_level(split(WORDS), added=FLAGGED, normalizer={"type": "NFKC"}),
    **{name: functools.partial(byte_level, split(r"[\s.,]", name)) for name in BEHAVIORS},
    **{
        form: functools.partial(byte_level, split(WORDS), normalizer={"type": form})
        for form in ["NFC", "NFD", "NFKC", "NFKD"]
    },
    "prepend": lambda: sentencepiece(normalizer=PREPEND),
    "gemma": lambda: sentencepiece(
        normalizer=replace(" ", "▁"),
        pre_tokenizer=split(" ", "MergedWithPrevious", kind="String"),
        decoder={
            "type": "Sequence",
            "decoders": [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}],
        },
    ),
    "prepend-flags": lambda: sentencepiece(normalizer=PREPEND, added=FLAGGED),
    "metaspace-first": lambda: sentencepiece(pre_tokenizer=metaspace("first", False), added=FLAGGED),
    "metaspace-always": lambda: sentencepiece(pre_tokenizer=metaspace("always", True)),
    "metaspace-never": lambda: sentencepiece(pre_tokenizer=metaspace("never", True)),
    "both-ends": lambda: sentencepiece(normalizer=PREPEND, post_processor=template("<s>", "A", "</s>")),
    "fused-unknown": lambda: sentencepiece(normalizer=PREPEND, options={"byte_fallback": False}),
    "single-unknown": lambda: sentencepiece(
        pre_tokenizer=metaspace("always", True),
        decoder=metaspace("always", True),
        options={"byte_fallback": False, "fuse_unk": False},
    ),
}
PUBLISHED = ["llama2", "llama3_1", "qwen3", "smollm2"]


# ---- Running both


def write(folder, tokenizer, **settings):
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def start(folder, requests=()):
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    return subprocess.run([TOOL, folder], input=lines.encode(), capture_output=True, timeout=300)


def ask(folder, requests):
    """The tokenizer's description, then an answer for each request."""
    result = start(folder, requests)
    assert result.returncode == 0, result.stderr.decode()
    return [json.loads(line) for line in result.stdout.splitlines()]


def encode(folder, *texts, add_special=False):
    return ask(folder, [{"text": text, "add_special": add_special} for text in texts])[1:]


def load_library(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).compile()


@pytest.fixture(scope="module", params=[*SMALL, *PUBLISHED])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param in SMALL:
        return write(folder, SMALL[request.param]())
    if request.param == "smollm2":
        return request.getfixturevalue("trained_model")
    source = harness.REFERENCE_DATA / "tokenizers" / request.param
    if not source.exists():
        pytest.skip(f"{source} is missing")
    (folder / "tokenizer.json").write_bytes(lzma.decompress((source / "tokenizer.json.xz").read_bytes()))
    shutil.copy(source / "tokenizer_config.json", folder)
    return folder


@pytest.fixture(scope="module")
def library(folder):
    return load_library(folder)


# ---- Tests


def test_ids_equal_the_librarys(folder, library):
    requests = [{"text": text, "add_special": i % 2 == 0} for i, text in enumerate(texts_for(library))]
    description, *answers = ask(folder, requests)
    assert description["size"] == library.get_vocab_size()
    for request, ids in zip(requests, answers, strict=True):
        expected = library.encode(request["text"], add_special_tokens=request["add_special"]).ids
        assert ids == list(expected), ascii(request["text"])


def test_streamed_text_equals_the_librarys(folder, library):
    """The tool fails if any one piece is not valid UTF-8."""
    sequences = [list(library.encode(text).ids) for text in texts_for(library)]
    # Random ids break characters. After byte fallback the library then discards the whole run of bytes, which
    # a stream cannot do, so those tokens are left to test_broken_characters_become_replacements.
    generator = random.Random(3)
    for _ in range(200):
        ids = generator.choices(range(library.get_vocab_size()), k=12)
        sequences.append([id for id in ids if not library.id_to_token(id).startswith("<0x")])
    requests = [{"ids": ids, "skip_special": i % 2 == 0} for i, ids in enumerate(sequences)]
    for request, pieces in zip(requests, ask(folder, requests)[1:], strict=True):
        assert "".join(pieces) == library.decode(request["ids"], request["skip_special"]), request


@pytest.mark.parametrize("name", ["gpt2", "nemo"])
def test_text_survives_a_round_trip(name, tmp_path):
    folder = write(tmp_path, SMALL[name]())
    answers = ask(folder, [{"ids": ids} for ids in encode(folder, *TEXTS)])[1:]
    assert ["".join(pieces) for pieces in answers] == TEXTS


def test_broken_characters_become_replacements(tmp_path):
    tokenizer = SMALL["prepend"]()
    edges = [0x41, 0x80, 0x90, 0xA0, 0xBF, 0xC0, 0xC3, 0xE0, 0xE2, 0xED, 0xF0, 0xF4, 0xFF]
    generator = random.Random(4)
    texts = ["😀".encode(), *(bytes(generator.choices(edges, k=8)) for _ in range(500))]
    requests = [{"ids": [tokenizer["model"]["vocab"][f"<0x{byte:02X}>"] for byte in text]} for text in texts]
    answers = ask(write(tmp_path, tokenizer), requests)[1:]
    assert answers[0] == ["", "", "", "😀", ""]
    assert ["".join(pieces) for pieces in answers] == [text.decode(errors="replace") for text in texts]


def test_ids_beyond_the_vocabulary_have_no_text(tmp_path):
    assert ask(write(tmp_path, SMALL["gpt2"]()), [{"ids": [-1, 10**6]}])[1] == ["", "", ""]


@pytest.mark.parametrize("name", ["NFC", "nemo", "prepend"])
def test_long_runs_finish(name, tmp_path):
    """At this length a quadratic step would outlast the tool's time limit, and recursion the stack."""
    folder = write(tmp_path, SMALL[name]())
    texts = [unit * (1 << 19) for unit in ["a", "A", " ", "\n "]] + ["\u0301" * 200_000 + "\u0323" * 200_000]
    library = load_library(folder)
    for text, ids in zip(texts, encode(folder, *texts), strict=True):
        same = ids == list(library.encode(text, add_special_tokens=False).ids)
        assert same, ascii(text[:8])


def test_a_repeated_group_may_outgrow_the_compiled_patterns_stack(tmp_path):
    folder = write(tmp_path, byte_level(split("(?:a|ab)+c|.")))
    text = "ab" * 20_000 + "c"
    assert encode(folder, text) == encode(write(tmp_path, byte_level()), text)


def test_other_spellings_of_a_file_give_the_same_ids(tmp_path):
    tokenizer = sentencepiece(pre_tokenizer=metaspace("always", True))
    expected = encode(write(tmp_path, tokenizer), *TEXTS, add_special=True)
    tokenizer["model"]["merges"] = [" ".join(pair) for pair in tokenizer["model"]["merges"]]
    del tokenizer["model"]["type"]
    tokenizer["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    tokenizer["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    tokenizer["padding"] = {"strategy": {"Fixed": 512}, "direction": "Right", "pad_id": 0}
    folder = write(tmp_path, tokenizer, add_bos_token=False, add_eos_token=True, model_max_length=10**30)
    assert encode(folder, *TEXTS, add_special=True) == expected


def test_the_settings_file_names_the_end_token_and_adds_tokens(tmp_path):
    tokenizer = SMALL["metaspace-never"]()
    size = len(tokenizer["model"]["vocab"])
    added = {str(size): added_token("<turn>")}
    write(tmp_path, tokenizer, added_tokens_decoder=added, eos_token={"content": "<turn>"}, pad_token="<pad>")
    requests = [{"text": "<pad><turn>"}, {"ids": [0, size], "skip_special": True}]
    assert ask(tmp_path, requests) == [{"size": size + 1, "end_token": size}, [0, size], ["", "", ""]]
    (tmp_path / "tokenizer_config.json").unlink()
    assert ask(tmp_path, []) == [{"size": size, "end_token": -1}]


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("model.type", "Unigram", 'model: "Unigram" is not supported'),
        ("model.dropout", 0.1, '"dropout" is not supported'),
        ("model.end_of_word_suffix", "</w>", '"end_of_word_suffix" is not supported'),
        ("model.vocab", [], '"vocab" must be an object'),
        ("model.vocab.a", 1 << 40, "id must be a whole number"),
        ("model.vocab.a", 0, "two tokens have the id 0"),
        ("model.merges", [["a", "nothing"]], 'merge 1, into "anothing"'),
        ("model.merges", ["a"], "merge 1 is not a pair"),
        ("normalizer", {"type": "Precompiled"}, 'normalizer: "Precompiled" is not supported'),
        ("pre_tokenizer", {"type": "Whitespace"}, 'pre_tokenizer: "Whitespace" is not supported'),
        ("pre_tokenizer", split("a", "Sideways"), 'behavior "Sideways" is not supported'),
        ("pre_tokenizer", split("(a"), "the pattern does not compile"),
        ("pre_tokenizer", split("[a[bc]]"), "a class inside a class is not supported"),
        ("pre_tokenizer", split(r"\d{1,3}+"), "a count followed by + is not supported"),
        ("pre_tokenizer", metaspace("first", True) | {"replacement": "ab"}, "must be one character"),
        ("post_processor", {"type": "BertProcessing"}, '"BertProcessing" is not supported'),
        ("post_processor", template("<s>"), "the text exactly once"),
        ("decoder", {"type": "WordPiece"}, 'decoder: "WordPiece" is not supported'),
        ("decoder", {"type": "Strip", "content": " ", "start": 1, "stop": 0}, "after Fuse"),
        ("decoder", None, "decoder: there is none"),
        ("added_tokens", [added_token("<new>") | {"id": 5}], "belongs to another token"),
    ],
)
def test_what_is_unsupported_or_broken_is_refused_by_name(path, value, message, tmp_path):
    tokenizer = SMALL["prepend"]()
    *parents, key = path.split(".")
    functools.reduce(dict.get, parents, tokenizer)[key] = value
    result = start(write(tmp_path, tokenizer))
    assert result.returncode == 78
    assert f"{tmp_path}/tokenizer.json: " in result.stderr.decode()
    assert message in result.stderr.decode()


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    result = start(tmp_path)
    assert result.returncode == 78
    assert "tokenizer.json is missing" in result.stderr.decode()
