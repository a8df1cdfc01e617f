"""`tpd pull` against a mock hub, which redirects weights to a second server as the real one does."""

import concurrent.futures
import hashlib
import json
import os
import pathlib
import random
import shutil
import subprocess

import pytest

import harness
import mock_server
import tiny
import tiny_drafters

WEIGHTS = random.Random(0).randbytes(300_000)
NEEDED = {
    "config.json": json.dumps(tiny.FAMILIES[tiny.DEFAULT].config).encode(),
    "tokenizer.json": b'{"model": {}}',
    "chat_template.jinja": b"",
    "additional_chat_templates/tool_use.jinja": b"tools",
    "model.safetensors": WEIGHTS,
}
UNNEEDED = [
    "README.md",
    "pytorch_model.bin",
    "consolidated.safetensors",
    "onnx/model.onnx",
    "original/config.json",
]


def checksum(name, content):
    if name.endswith(".safetensors"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Hub:
    def __init__(self, home):
        self.home = home
        self.folder = home / "hub/models--org--name"
        self.commit = "a" * 40
        self.files = NEEDED | dict.fromkeys(UNNEEDED, b"unneeded")
        self.refusal = None  # a status and an error code for every request
        self.limits = []  # the headers with which the next requests get 429
        self.weight_size = None  # what the hub claims
        self.mishaps = []  # what goes wrong with the next downloads from storage
        self.hub_tokens, self.storage_tokens, self.ranges = set(), set(), []

    def respond(self, request):
        self.hub_tokens.add(request.headers["Authorization"])
        if self.limits:
            return request.answer(429, headers=self.limits.pop(0))
        if self.refusal:
            return request.answer(self.refusal[0], headers={"X-Error-Code": self.refusal[1]})
        if request.path.startswith("/api/models/org/name/revision/"):
            self.revision = request.path.rpartition("/")[2]
            listing = {"sha": self.commit, "siblings": [{"rfilename": name} for name in self.files]}
            return request.answer(200, json.dumps(listing).encode())
        name = request.path.partition(self.commit + "/")[2]
        content = self.files[name]
        tag = f'"{checksum(name, content)}"'
        if name.endswith(".safetensors"):
            headers = {
                "Location": f"{self.storage}/{name}",
                "X-Linked-Etag": tag,
                "X-Linked-Size": self.weight_size or len(content),
            }
            return request.answer(302, headers=headers)
        if request.path.startswith("/org/name/resolve/"):
            return request.answer(307, b"moved", {"Location": f"/api/resolve-cache/{self.commit}/{name}"})
        return request.answer(200, content, {"ETag": "W/" + tag})

    def respond_from_storage(self, request):
        self.storage_tokens.add(request.headers["Authorization"])
        start = int(request.headers.get("Range", "bytes=0-")[6:-1])
        self.ranges.append(start)
        mishap = self.mishaps.pop(0) if self.mishaps else None
        content = self.files[request.path[1:]]
        if mishap == "refused":
            return request.answer(400, b"no")
        if mishap == "busy":
            return request.answer(503, b"busy")
        if mishap in ("no ranges", "damage"):
            return request.answer(200, content[::-1] if mishap == "damage" else content)
        headers = {
            "Content-Length": len(content) - start,
            "Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}",
        }
        request.answer(
            206 if start else 200,
            content[start : start + 1000 if mishap == "cut" else None] if mishap != "stall" else b"",
            headers,
        )
        if mishap == "stall":
            request.rfile.read(1)  # until the client gives up

    def pull(self, *arguments, model="org/name", **variables):
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))
        }
        environment |= {"HF_HOME": str(self.home), "HF_ENDPOINT": self.url, "no_proxy": "*"} | variables
        command = [harness.TPD, "pull", model, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    def pulled(self, *arguments, **variables):
        """The snapshot's files, after a pull that must succeed."""
        result = self.pull(*arguments, **variables)
        assert result.returncode == 0, result.stderr
        snapshot = self.folder / "snapshots" / self.commit
        assert result.stdout == f"{snapshot}\n"
        return {
            str(path.relative_to(snapshot)): path.read_bytes()
            for path in snapshot.rglob("*")
            if path.is_file()
        }

    def leave_partial(self, content):
        (self.folder / "blobs").mkdir(parents=True)
        (self.folder / "blobs" / f"{checksum('.safetensors', WEIGHTS)}.incomplete").write_bytes(content)

    def shard(self, *names):
        del self.files["model.safetensors"]
        self.files["model.safetensors.index.json"] = json.dumps(
            {"weight_map": {name: name for name in names}}
        ).encode()
        self.files |= {name: name.encode() for name in names}


@pytest.fixture
def hub(tmp_path):
    hub = Hub(tmp_path)
    with (
        mock_server.serve(hub.respond) as hub.url,
        mock_server.serve(hub.respond_from_storage) as hub.storage,
    ):
        yield hub


def test_only_needed_files_arrive_in_the_standard_layout_and_only_once(hub):
    assert hub.pulled() == NEEDED
    assert (hub.folder / "refs/main").read_text() == hub.commit
    assert {path.name for path in (hub.folder / "blobs").iterdir()} == {
        checksum(*file) for file in NEEDED.items()
    }
    link = hub.folder / "snapshots" / hub.commit / "model.safetensors"
    assert link.readlink() == pathlib.Path("../../blobs", checksum(link.name, WEIGHTS))

    assert hub.pulled() == NEEDED
    hub.commit = "b" * 40
    assert hub.pulled() == NEEDED
    assert hub.ranges == [0]


def test_shards_come_from_the_index(hub):
    hub.shard("model-1.safetensors", "model-2.safetensors")
    assert hub.pulled() == {name: content for name, content in hub.files.items() if name not in UNNEEDED}


@pytest.mark.parametrize("name", ["../outside.safetensors", "/outside.safetensors", "a/../../b.safetensors"])
def test_a_shard_cannot_leave_its_snapshot(hub, name):
    hub.shard(name)
    assert "not a safe name" in hub.pull().stderr
    assert hub.ranges == []


def test_a_revision_gets_its_own_reference(hub):
    assert hub.pulled("--revision", "refs/pr/1") == NEEDED
    assert hub.revision == "refs%2Fpr%2F1"
    assert (hub.folder / "refs/refs/pr/1").read_text() == hub.commit


def test_the_token_goes_to_the_hub_alone(hub):
    (hub.home / "token").write_text("from-file\n")
    hub.pulled()
    assert (hub.hub_tokens, hub.storage_tokens) == ({"Bearer from-file"}, {None})
    hub.pulled(HF_TOKEN="from-variable")
    assert "Bearer from-variable" in hub.hub_tokens


@pytest.mark.parametrize(
    ("partial", "mishaps", "ranges"),
    [
        (b"", ["cut"] * 6, [0, 1000, 2000, 3000, 4000, 5000, 6000]),
        (b"", ["busy", "stall"], [0, 0, 0]),
        (WEIGHTS[:500], [], [500]),
        (WEIGHTS[:500], ["no ranges"], [500]),
        (WEIGHTS, [], []),
        (b"wrong", [], [5, 0]),
    ],
    ids=["cut often", "busy and stalled", "interrupted", "range ignored", "all there", "damaged start"],
)
def test_a_download_resumes(hub, partial, mishaps, ranges):
    hub.leave_partial(partial)
    hub.mishaps = list(mishaps)
    assert hub.pulled(HF_HUB_DOWNLOAD_TIMEOUT="2" if "stall" in mishaps else "60") == NEEDED
    assert hub.ranges == ranges


def test_a_wrong_checksum_leaves_no_model(hub):
    hub.mishaps = ["damage"] * 2
    result = hub.pull()
    assert (result.returncode, result.stdout) == (69, "")
    assert "model.safetensors: its checksum is" in result.stderr
    assert not (hub.folder / "refs").exists()
    assert hub.pulled() == NEEDED


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((401, "GatedRepo"), "gated"),
        ((401, "RepoNotFound"), "check the name"),
        ((404, "RevisionNotFound"), "no such revision"),
    ],
)
def test_a_refusal_is_explained(hub, refusal, message):
    hub.refusal = refusal
    result = hub.pull()
    assert result.returncode == 78
    assert message in result.stderr


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_model_that_cannot_be_served_is_not_downloaded(hub, name):
    del hub.files[name]
    result = hub.pull()
    assert result.returncode == 78
    assert name in result.stderr
    assert not hub.ranges and not (hub.folder / "refs").exists()


def test_a_drafter_needs_no_tokenizer(hub):
    del hub.files["tokenizer.json"]
    hub.files["config.json"] = json.dumps(tiny_drafters.DRAFTERS["dflash2"]).encode()
    assert hub.pulled()["model.safetensors"] == WEIGHTS
    assert hub.pulled(HF_HUB_OFFLINE="1")["model.safetensors"] == WEIGHTS


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "other", "architectures": ["Other"]}, "ther"),
        ({"quantization_config": {"quant_method": "new"}}, "new"),
    ],
)
def test_the_configuration_is_checked_before_anything_else_is_fetched(hub, change, message):
    hub.files["config.json"] = json.dumps(json.loads(NEEDED["config.json"]) | change).encode()
    result = hub.pull()
    assert result.returncode == 78
    assert message in result.stderr.partition("--force")[2]
    assert len(list((hub.folder / "blobs").iterdir())) == 1
    assert hub.pulled("--force").keys() == NEEDED.keys()


def test_modelopts_own_file_is_fetched_and_checked_with_the_configuration(hub):
    hub.files["hf_quant_config.json"] = b'{"quantization": {"quant_algo": "W4A8_AWQ"}}'
    assert "quant_algo W4A8_AWQ" in hub.pull().stderr.partition("--force")[2]
    assert hub.pulled("--force").keys() == {"hf_quant_config.json", *NEEDED}


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"RateLimit": '"api";r=0;t=1'}, "1"),
        ({"RateLimit": '"pages";r=9;t=200, "api"; t=1; r=0', "Retry-After": "0"}, "1"),
        ({"RateLimit": "r=0;t=nan,;,", "Retry-After": "soon"}, "0.25"),
    ],
)
def test_it_waits_until_the_quota_is_renewed(hub, headers, seconds):
    hub.limits = [headers]
    result = hub.pull()
    assert result.returncode == 0
    assert f"HTTP 429; trying again in {seconds} s" in result.stderr


def test_a_file_too_large_for_plain_http_is_explained(hub):
    hub.weight_size, hub.mishaps = 60_000_000_000, ["refused"]
    hub.leave_partial(b"")
    # With a hole for the most of it, the test needs no such disk.
    os.truncate(next((hub.folder / "blobs").iterdir()), hub.weight_size - 1)
    result = hub.pull()
    shutil.rmtree(hub.folder)
    assert result.returncode == 78
    assert "model.safetensors: it has 60.0 GB" in result.stderr
    assert "hf download org/name" in result.stderr


def test_without_the_hub_only_a_complete_copy_will_do(hub):
    hub.pulled()
    with mock_server.serve(lambda request: None) as hub.url:  # hangs up on everyone
        assert hub.pulled() == NEEDED
        assert hub.pulled(HF_HUB_OFFLINE="1") == NEEDED
        (hub.folder / "blobs" / checksum(".safetensors", WEIGHTS)).unlink()
        result = hub.pull()
    assert result.returncode == 69
    assert "no answer from 127.0.0.1" in result.stderr


def test_bad_names_are_usage_errors(hub):
    assert hub.pull(model="../name").returncode == 64
    assert hub.pull("--revision", "../main").returncode == 64


def test_two_pulls_at_once_download_once(hub):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda _: hub.pull().returncode, range(2))) == [0, 0]
    assert hub.pulled() == NEEDED
    assert hub.ranges == [0]
