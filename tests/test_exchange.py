"""Other tools' keepset formats."""

import json
import os
import runpy
from importlib.metadata import distribution

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import logitsurgery
from logitsurgery.runtime_patch.format.keepset_files import read_keepset
from tests.checks import read

TARGETS = [
    *[("sglang", "map.pt"), ("fr-spec", "freq.pt"), ("rtp-llm", "output_tokens.json"), ("pck04", "theirs.json")],
    *[("speculators", "maps"), ("eagle3", "maps.pt"), ("eagle3", "maps.safetensors")],
]


def export(folder, ids, format, name):
    (folder / "keepset.json").write_text(json.dumps({"keep_ids": sorted(ids), "full_vocab": 300}))
    logitsurgery.export(folder / "keepset.json", format=format, output=folder / name)
    return folder / name


@given(st.sets(st.integers(0, 299), min_size=1), st.sampled_from(TARGETS))
def test_every_export_reads_back(tmp_path, ids, target):
    assert read_keepset(export(tmp_path, ids, *target), 300).keep_ids == tuple(sorted(ids))


def test_what_the_files_hold(tmp_path):
    maps = export(tmp_path, [0, 2, 5], "speculators", "maps")
    d2t, t2d = np.load(maps / "d2t.npy"), np.load(maps / "t2d.npy")
    assert d2t.tolist() == [0, 1, 3] and d2t.dtype == np.int64
    assert t2d.tolist() == [token in (0, 2, 5) for token in range(300)] and t2d.dtype == bool
    assert torch.load(export(tmp_path, [0, 2, 5], "sglang", "map.pt"), weights_only=True) == [0, 2, 5]
    assert read(export(tmp_path, [0, 2, 5], "rtp-llm", ".") / "output_tokens.json") == [0, 2, 5]


@pytest.mark.parametrize(
    "text",
    [
        '{"kept_ids": [5, 0, 2], "vocab_size": 300}',
        '{"keep_ids": [0, 2.0, "5"]}',
        "[0, 2, 5, 5]",
        "[[0, 2], [5]]",
        "0\r\n2\r\n5\r\n",
        "0, 2, 5",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_foreign_and_typed_keepsets(tmp_path, text, encoding):
    (tmp_path / "ids").write_bytes(text.encode(encoding))
    assert read_keepset(tmp_path / "ids", 300).keep_ids == (0, 2, 5)


def test_rtp_llm_tokens_as_text(tmp_path, vocabulary):
    (tmp_path / "output_tokens.json").write_text('["<|im_end|>", "a"]')
    assert read_keepset(tmp_path / "output_tokens.json", 1024, vocabulary).keep_ids == (2, *vocabulary.encode("a"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "no token ids"),
        ("[1, 300]", "300"),
        ("[-1]", "-1"),
        ("[1.5]", "1.5"),
        ("[true]", "True"),
        ('{"ids": [1]}', "keep_ids"),
        ('{"keep_ids": [1], "full_vocab": 299}', "299"),
        ('{"keep_ids": [1], "format_version": 2}', "format_version 2"),
        ("[1, 2", "not valid JSON"),
    ],
)
def test_bad_keepsets(tmp_path, text, message):
    (tmp_path / "k.json").write_text(text)
    with pytest.raises(logitsurgery.SurgeryError, match=f"k.json.*{message}"):
        read_keepset(tmp_path / "k.json", 300)


def test_d2t_of_absolute_ids_is_caught_by_its_mask(tmp_path):
    maps = export(tmp_path, [0, 2, 5], "speculators", "maps")
    np.save(maps / "d2t.npy", np.array([0, 2, 5]))
    with pytest.raises(logitsurgery.SurgeryError, match="offsets"):
        read_keepset(maps / "d2t.npy")


def test_pickled_code_never_runs(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(MakesAFolder(), tmp_path / "map.pt")
    np.save(tmp_path / "map.npy", np.array([MakesAFolder()]))
    for name in ("map.pt", "map.npy"):
        with pytest.raises(logitsurgery.SurgeryError, match="pickle"):
            read_keepset(tmp_path / name, 300)
    assert not (tmp_path / "ran").exists()


def test_maps_equal_speculators_own(tmp_path):
    # Only this one module: speculators is installed without the training stack that its package imports.
    file = distribution("speculators").locate_file("speculators/train/vocab_mapping.py")
    build = runpy.run_path(str(file))["build_vocab_mappings_from_distribution"]
    ids = [3, 4, 17, 200, 299]
    d2t, t2d = build(dict.fromkeys(ids, 1), len(ids), 300)
    maps = export(tmp_path, ids, "speculators", "maps")
    torch.testing.assert_close([torch.from_numpy(np.load(maps / name)) for name in ("d2t.npy", "t2d.npy")], [d2t, t2d])
