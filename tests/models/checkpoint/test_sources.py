"""Where files come from: a hub that the tests serve, and folders that are not what they seem."""

import functools
import http.server
import json
import os
import threading
from pathlib import Path

import huggingface_hub.constants
import pytest
from folders import assert_same_parameters, contents, put_shards, take_tensors

from jaxops.models import DebertaForSequenceClassification, DebertaModel

load = DebertaForSequenceClassification.from_pretrained
FIRST, SECOND = "1" * 40, "2" * 40
TEXT_FILES = {
    "vocab.txt": b"a",
    "tokenizer_config.json": b"{}",
    "modules.json": b'[{"path": "", "type": "Transformer"}, {"path": "1_P", "type": "Pooling"}]',
    "sentence_bert_config.json": b'{"max_seq_length": 8}',
    "1_P/config.json": b'{"pooling_mode": "cls"}',
}


@pytest.fixture
def refused():
    """Files that get a bare status, without the Hub's own headers."""
    return {}


@pytest.fixture
def files(folder):
    put_shards(folder, take_tensors(folder))
    return {f"c/{name}": data for name, data in contents(folder).items()}


@pytest.fixture
def hub(files, refused, tmp_path_factory, monkeypatch):
    """Serves a/b, whose branch moves on after the first download, to other weights."""
    tokens, downloads = [], []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, _, repository, _, revision, name = self.path.split("/", 5)
            commit = revision if len(revision) == 40 else SECOND if downloads else FIRST
            tokens.append(self.headers.get("Authorization"))
            data = files.get(name, b"") if commit == FIRST else b"moved"
            if name in refused:
                return self.send_error(refused[name])
            self.send_response(200 if repository == "b" and data else 404)
            self.send_header(
                "X-Error-Code", "EntryNotFound" if repository == "b" else "RepoNotFound"
            )
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{abs(hash(data))}"')
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            if self.path.startswith("/api/"):
                return self.send_listing()
            data = self.do_HEAD()
            downloads.append(self.path)
            self.wfile.write(data)

        def send_listing(self):
            if "listing" in refused or not self.path.startswith("/api/models/"):
                return self.send_error(404)
            if "/revision/" in self.path:  # The oldest huggingface_hub asks this before it lists.
                return self.send_json({"id": "a/b", "sha": self.path.rpartition("/")[2]})
            tokens.append(self.headers.get("Authorization"))
            listed = (name for name in files if not name.endswith(".metadata"))  # As on a mirror.
            entries = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in listed]
            self.send_json(entries)

        def send_json(self, value):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield tokens, {"cache_dir": tmp_path_factory.mktemp("cache"), "subfolder": "c"}
        server.shutdown()


@pytest.mark.parametrize("revision", [None, "v2"])
def test_all_files_come_from_one_commit_and_then_from_the_cache(model, hub, revision):
    tokens, options = hub
    assert_same_parameters(load("a/b", revision=revision, token="secret", **options), model)
    assert set(tokens) == {"Bearer secret"}
    tokens.clear()
    assert_same_parameters(load("a/b", revision=revision, local_files_only=True, **options), model)
    assert tokens == []


def test_a_colberts_settings_are_found_where_the_listing_lacks_them(hub, files):
    config = json.loads(files["c/config.json"]) | {"architectures": ["HF_ColBERT"]}
    files["c/config.json"] = json.dumps(config).encode()
    files["c/artifact.metadata"] = b'{"doc_maxlen": 9}'
    for is_offline in False, True:
        model = DebertaModel.from_pretrained("a/b", local_files_only=is_offline, **hub[1])
        settings = model._text_files.contents["config_sentence_transformers.json"]
        assert json.loads(settings)["document_length"] == 9


def test_absent_files_cost_few_requests(hub, files):
    requests, options = hub
    load("a/b", **options, token=False)
    assert len(requests) <= 2 * len(files) + 2
    requests.clear()
    load("a/b", **options, token=False, revision=FIRST)
    assert requests == []


@pytest.fixture
def encoder(hub, files):
    files |= {f"c/{name}": data for name, data in TEXT_FILES.items()}
    return functools.partial(DebertaModel.from_pretrained, "a/b", **hub[1], token=False)


def fetch(hub, names):
    for name in names:
        options = {"cache_dir": hub[1]["cache_dir"], "token": False, "revision": FIRST}
        huggingface_hub.hf_hub_download("a/b", name, **options)


@pytest.mark.parametrize("has_listing", [True, False])
@pytest.mark.parametrize("name", ["vocab.txt", "modules.json", "sentence_bert_config.json"])
def test_a_file_that_the_hub_refuses_is_not_taken_to_be_absent(encoder, refused, name, has_listing):
    refused |= {f"c/{name}": 403} | ({} if has_listing else {"listing": 404})
    # The model itself may be out of reach by then.
    with pytest.raises(FileNotFoundError, match=r"(?s)403|Results depend on .* while the Hub"):
        encoder()._text_files.complete()


@pytest.mark.parametrize("has_listing", [True, False])
def test_offline_a_cache_with_the_pipeline_is_complete(hub, files, encoder, has_listing):
    fetch(hub, files)
    if has_listing:
        encoder(revision=FIRST)
    assert encoder(revision=FIRST, local_files_only=True)._text_files.complete() == TEXT_FILES


@pytest.mark.parametrize("name", TEXT_FILES)
def test_offline_a_cache_without_a_listing_must_have_each_part(hub, files, encoder, name):
    fetch(hub, files.keys() - {f"c/{name}"})
    model = encoder(revision=FIRST, local_files_only=True)
    assert model._text_files.unknown == (name.replace("vocab.txt", "tokenizer.json"),)


def test_offline_a_listing_shows_that_there_is_no_pipeline(hub, files, encoder):
    del files["c/modules.json"]
    options = {"cache_dir": hub[1]["cache_dir"], "token": False, "revision": FIRST}
    huggingface_hub.snapshot_download("a/b", **options)
    found = encoder(revision=FIRST, local_files_only=True)._text_files.complete()
    assert found.keys() == {"vocab.txt", "tokenizer_config.json"}


def test_offline_an_unknown_pipeline_stays_unknown_when_saved(
    hub, files, encoder, tmp_path_factory
):
    fetch(hub, files.keys() - {"c/modules.json"})
    offline, saved = {"revision": FIRST, "local_files_only": True}, tmp_path_factory.mktemp("saved")
    with pytest.warns(UserWarning, match="without knowing its modules.json"):
        (model := encoder(**offline)).save_pretrained(saved)
    for each in model, DebertaModel.from_pretrained(saved):
        with pytest.raises(FileNotFoundError, match=r"Results depend on modules\.json, which"):
            each._text_files.complete()
    with pytest.raises(json.JSONDecodeError):  # As sentence-transformers reads it.
        json.loads((saved / "modules.json").read_text())
    (saved / "modules.json").unlink()
    assert "vocab.txt" in DebertaModel.from_pretrained(saved)._text_files.complete()
    # A classifier's results do not depend on a pipeline.
    assert "vocab.txt" in load("a/b", **hub[1], **offline).deberta._text_files.complete()


def test_a_mirrors_bare_404_does_not_end_the_downloads(model, hub, refused):
    refused |= dict.fromkeys(["listing", "c/adapter_config.json", "c/model.safetensors"], 404)
    assert_same_parameters(load("a/b", **hub[1], token=False), model)


def test_a_refusal_is_named_as_the_cause_of_missing_weights(hub, refused):
    refused["c/model.safetensors.index.json"] = 403
    with pytest.raises(FileNotFoundError, match="403"):
        load("a/b", **hub[1], token=False)


@pytest.mark.parametrize("name", ["out/run1/ck", "out/run1", "run 1", Path("out"), "./out"])
def test_a_mistyped_folder_is_called_that(hub, name):
    with pytest.raises(OSError, match="is not a folder"):
        load(name, **hub[1], token=False)


def test_weights_that_cannot_be_read_say_why(folder):
    file = folder / "model.safetensors"
    file.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match="safetensors is a Git LFS pointer"):
        load(folder)
    if os.getuid():  # Root may read anything.
        file.chmod(0)
        with pytest.raises(PermissionError, match=r"model\.safetensors"):
            load(folder)
    file.unlink()
    file.symlink_to("gone")
    with pytest.raises(FileNotFoundError, match="links to gone, which does not exist"):
        load(folder)
    file.unlink()
    file.mkdir()
    with pytest.raises(IsADirectoryError, match=r"model\.safetensors"):
        load(folder)
