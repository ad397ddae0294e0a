"""Tiny checkpoints, and what their source models say in transformers."""

import os
from functools import cache

import pytest
import torch
import transformers

import logitsurgery
from tests import tiny

# SGLang reads these as it is imported. They select its CPU mode, and keep it on loopback.
os.environ.update(SGLANG_USE_CPU_ENGINE="1", SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
# On heads as small as the tests', the screen would lose the timing at load, and never be used.
os.environ["LOGITSURGERY_MAX_STATES"] = "32"

KEPT = tiny.keep_ids()  # 500, so that SGLang pads the head with zero rows
DROPPED = sorted(set(range(tiny.VOCAB)) - set(KEPT))
SCHEMES = ["w8a8", "w8a16", "w4a16", "fp8", "nvfp4"]
HEADS = {"pruned": {}, "finite": {"fill": "finite"}, "rescued": {"rescue": True, "keepset": None}}
HEADS |= {scheme: {"quantize": scheme} for scheme in SCHEMES}


class Zoo:
    def __init__(self, folder):
        self.folder = folder
        self.keepset = tiny.write_keepset(folder / "keepset.json", KEPT)

    def path(self, family, head=None):
        """The source checkpoint, or its copy with one of HEADS."""
        path = self.folder / f"{family}-{head or 'source'}"
        if not path.exists():
            if head:
                logitsurgery.prune(self.path(family), output=path, **{"keepset": self.keepset, **HEADS[head]})
            else:
                (tiny.save_peaked if family.endswith("-peaked") else tiny.save)(path, family.removesuffix("-peaked"))
        return path

    def run(self, family, token_ids, head=None):
        return self.run_folder(self.path(family), family, token_ids, head)

    @torch.no_grad()
    def run_folder(self, folder, family, token_ids, head=None):
        """The source model's last hidden states, and the logits that this head should give."""
        output = _reference(folder, family)(torch.tensor([token_ids]), output_hidden_states=True)
        logits = output.logits[0]
        if head in ("pruned", "finite"):
            logits[:, DROPPED] = -torch.inf if head == "pruned" else -16384
        return output.hidden_states[-1][0], logits


@cache
def _reference(path, family):
    return getattr(transformers, tiny.FAMILIES[family.removesuffix("-peaked")][0]).from_pretrained(path)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def runtime(zoo, tmp_path_factory):
    """SGLang's settings and process groups, for the tests of its layers."""
    from tests.sglang_engine.loader import start_runtime

    start_runtime(zoo.path("llama"), tmp_path_factory.mktemp("ranks") / "file")
    with torch.no_grad():
        yield


def assert_right(got, expected):
    """Logits or logprobs."""
    torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-6)
