"""Where files come from: a hub that the tests serve, and folders that are not what they seem."""

import http.server
import os
import threading
from pathlib import Path

import huggingface_hub.constants
import pytest
from folders import assert_same_parameters, contents, put_shards, take_tensors

from jaxops.models import DebertaForSequenceClassification

load = DebertaForSequenceClassification.from_pretrained
FIRST, SECOND = "1" * 40, "2" * 40


@pytest.fixture
def refused():
    """Files that get a bare status, without the Hub's own headers."""
    return {}


@pytest.fixture
def hub(folder, refused, tmp_path_factory, monkeypatch):
    """Serves a/b, whose branch moves on after the first download, to other weights."""
    put_shards(folder, take_tensors(folder))
    files = {f"c/{name}": data for name, data in contents(folder).items()}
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
            data = self.do_HEAD()
            downloads.append(self.path)
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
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


def test_a_file_that_the_hub_refuses_is_not_taken_to_be_absent(hub, refused):
    refused["c/vocab.txt"] = 403
    with pytest.warns(UserWarning, match=r"(?s)may lack some of its tokenizer's.*403"):
        load("a/b", **hub[1], token=False)


@pytest.mark.filterwarnings("error:The Hub")
def test_a_mirrors_bare_404_does_not_end_the_downloads(model, hub, refused):
    refused["c/adapter_config.json"] = refused["c/model.safetensors"] = 404
    assert_same_parameters(load("a/b", **hub[1], token=False), model)


def test_a_refusal_is_named_as_the_cause_of_missing_weights(hub, refused):
    refused["c/model.safetensors"] = 403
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
