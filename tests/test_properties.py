"""Invariants of the id maps, the packing and the tensor files."""

import json

import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from logitsurgery.runtime_patch.format.marker import Marker, read_marker
from logitsurgery.runtime_patch.heads.pruned import Scatter
from logitsurgery.surgery.checkpoint import tensors as tensor_files
from logitsurgery.surgery.checkpoint.tensors import DTYPES, Streamed, read_header, write_tensors
from tests.checks import same_bytes

markers = st.integers(1, 600).flatmap(
    lambda vocab: st.sets(st.integers(0, vocab - 1), min_size=1).map(lambda ids: Marker(tuple(sorted(ids)), vocab))
)


@given(markers)
def test_a_marker_survives_json(marker):
    assert read_marker(json.loads(json.dumps({"text_config": {"logitsurgery": marker.to_block()}}))) == marker


@given(
    markers,
    st.integers(0, 70),
    st.lists(st.integers(0, 3), max_size=2),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_scatter_undoes_selection(marker, padding, batch, dtype):
    full, ids, scatter = torch.randn(*batch, marker.full_vocab).to(dtype), list(marker.keep_ids), Scatter(marker)
    scattered = scatter(torch.nn.functional.pad(full[..., ids], (0, padding)))
    assert scattered.equal(full.where(torch.isin(torch.arange(marker.full_vocab), torch.tensor(ids)), -torch.inf))
    assert scatter.token_ids(full[..., ids].argmax(-1)).equal(scattered.argmax(-1))
    assert scatter.remask(scattered.tanh()).isneginf().equal(scattered.isneginf())


@given(
    st.lists(st.sampled_from(list(DTYPES.values())), min_size=1, max_size=4), st.sets(st.integers(0, 40), min_size=1)
)
def test_copied_and_sliced_tensors_read_back_in_safetensors(tmp_path, monkeypatch, dtypes, rows):
    monkeypatch.setattr(tensor_files, "CHUNK_BYTES", 50)
    tensors = {str(index): (torch.rand(41, 3) * 99).to(dtype) for index, dtype in enumerate(dtypes)}
    save_file(tensors, tmp_path / "in")
    stored, rows = read_header(tmp_path / "in"), sorted(rows)
    write_tensors(tmp_path / "out", {"sliced": Streamed.of(stored["0"].rows(rows)), **stored}, {})
    written = load_file(tmp_path / "out")
    assert same_bytes(written.pop("sliced"), tensors["0"][rows])
    assert written.keys() == tensors.keys() and all(same_bytes(written[name], tensors[name]) for name in tensors)


@given(st.sampled_from(list(DTYPES.values())), st.lists(st.integers(0, 40), min_size=1))
def test_rows_are_read_in_any_order_and_with_repeats(tmp_path, monkeypatch, dtype, rows):
    monkeypatch.setattr(tensor_files, "CHUNK_BYTES", 50)
    tensor = (torch.rand(41, 3) * 99).to(dtype)
    save_file({"tensor": tensor}, tmp_path / "in")
    assert same_bytes(read_header(tmp_path / "in")["tensor"].rows(rows), tensor[rows])
