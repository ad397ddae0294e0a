"""`PCK04_KEEPSET` applies to an unmarked checkpoint whose head has exactly its number of rows, and to no other."""

import pytest

from logitsurgery import SurgeryError
from tests import tiny
from tests.vllm_engine.layers.loader import check_head, load
from tests.vllm_engine.zoo import KEPT, as_pck04


@pytest.fixture
def name_keepset(monkeypatch, tmp_path):
    return lambda ids: monkeypatch.setenv("PCK04_KEEPSET", str(tiny.write_keepset(tmp_path / "keepset.json", ids)))


@pytest.fixture
def unmarked(zoo, tmp_path):
    return as_pck04(zoo.get("pruned", "gemma4"), tmp_path / "model")


def test_unmarked_checkpoint(zoo, unmarked, name_keepset):
    name_keepset(KEPT)
    check_head(load(unmarked), zoo.source("gemma4"), "pruned")


def test_other_checkpoints_ignore_it(zoo, kind, name_keepset):
    name_keepset(tiny.keep_ids(len(KEPT), seed=1))
    check_head(load(zoo.source()), zoo.source(), "ordinary")
    check_head(load(zoo.get(kind)), zoo.source(), kind)


def test_keepset_of_another_size(unmarked, name_keepset):
    name_keepset(KEPT[:-1])
    with pytest.raises(AssertionError):
        load(unmarked)


def test_unsorted_keepset(unmarked, name_keepset):
    name_keepset(KEPT[::-1])
    with pytest.raises(SurgeryError, match="ascending"):
        load(unmarked)
