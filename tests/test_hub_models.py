"""Hub ids, opened by the real client from a Hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_api, hf_hub_download

from logitsurgery import SurgeryError
from logitsurgery.surgery.checkpoint.folder import open_checkpoint

NAME, OLD, NEW = "someone/tiny", "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        model = self.server.model
        file = self.path.rsplit("/", 1)[1]
        if self.path.startswith("/api/models/"):
            siblings = [{"rfilename": name} for name in model.files]
            body = json.dumps({"id": NAME, "sha": model.commit, "siblings": siblings}).encode()
        else:
            body = model.files.get(file, b"")
        self.send_response(403 if file in model.refused else 200)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", model.commit)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def model(tmp_path, monkeypatch):
    """What the Hub holds under NAME, for a test to change."""
    files = {"config.json": b'{"vocab_size": 10}', "generation_config.json": b'{"eos_token_id": 3}'}
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.model = SimpleNamespace(commit=OLD, files=files, refused=[])
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield server.model
        server.shutdown()


def test_the_hubs_commit_is_opened_and_not_an_older_one_in_the_cache(model):
    hf_hub_download(NAME, "config.json")
    model.commit, model.files = NEW, {"config.json": b'{"vocab_size": 20}'}
    checkpoint = open_checkpoint(NAME)
    assert (checkpoint.revision, checkpoint.config) == (NEW, {"vocab_size": 20})


def test_a_model_that_became_an_adapter_is_not_taken_from_the_cache(model):
    hf_hub_download(NAME, "config.json")
    model.commit, model.files = NEW, {"adapter_config.json": b"{}"}
    model.refused = ["adapter_config.json"]  # The listing is enough to tell, so no file is asked for.
    with pytest.raises(SurgeryError, match="PEFT adapter"):
        open_checkpoint(NAME)


def test_half_a_download_is_never_opened(model):
    model.refused = ["generation_config.json"]
    for _ in range(2):
        with pytest.raises(SurgeryError, match="the Hub can't give it"):
            open_checkpoint(NAME, revision=OLD)
    model.refused = []
    assert open_checkpoint(NAME, revision=OLD).generation_config == {"eos_token_id": 3}


def test_what_was_fetched_opens_offline_and_says_what_it_lacks(model, monkeypatch):
    open_checkpoint(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    checkpoint = open_checkpoint(NAME)
    assert (checkpoint.revision, checkpoint.generation_config) == (OLD, {"eos_token_id": 3})
    with pytest.raises(SurgeryError, match="only the small files"):
        assert checkpoint.tensors


def test_an_older_snapshot_does_not_stand_in_for_a_failed_download(model):
    open_checkpoint(NAME)
    model.commit, model.refused = NEW, ["generation_config.json"]
    with pytest.raises(SurgeryError, match="the Hub can't give it"):
        open_checkpoint(NAME)
