"""Bad input is refused before anything is written, and an interrupted run leaves nothing that loads."""

import os
import resource
import signal
import subprocess
import sys

import pytest
import torch

import logitsurgery
from logitsurgery.surgery.io.storage import staged_folder
from tests import tiny
from tests.checks import copy_of, edit_json, edit_tensors, read

INDEX = "model.safetensors.index.json"


def first_shard(folder):
    return min(folder.glob("*.safetensors"))


def replace_weights(folder, name):
    for file in folder.glob("model*"):
        file.unlink()
    (folder / name).write_bytes(b"\x80\x04")


def add_to_head(folder, name, tensor):
    shard = read(folder / INDEX)["weight_map"]["lm_head.weight"]
    edit_tensors(folder, lambda tensors: tensors.update({name: tensor}), shard)


def remove_head(folder):
    shard = read(folder / INDEX)["weight_map"]["lm_head.weight"]
    edit_tensors(folder, lambda tensors: tensors.update(other=tensors.pop("lm_head.weight")), shard)
    edit_json(folder / INDEX, lambda index: index["weight_map"].pop("lm_head.weight"))


def point_index_at(folder, file):
    edit_json(folder / INDEX, lambda index: index["weight_map"].update({"model.norm.weight": file}))


DAMAGE = {
    "lm_head.logit_scale": lambda folder: add_to_head(folder, "lm_head.logit_scale", torch.ones(tiny.VOCAB)),
    "no scale or config": lambda folder: add_to_head(folder, "lm_head.weight", torch.ones(1024, 128, dtype=torch.int8)),
    "GGUF": lambda folder: replace_weights(folder, "model.gguf"),
    "pickle": lambda folder: replace_weights(folder, "pytorch_model.bin"),
    "model-00001.*missing": lambda folder: first_shard(folder).unlink(),
    "model-00001.*truncated": lambda folder: os.truncate(first_shard(folder), first_shard(folder).stat().st_size - 9),
    "'../x.safetensors'.*outside": lambda folder: point_index_at(folder, "../x.safetensors"),
    "'/x.safetensors'.*outside": lambda folder: point_index_at(folder, "/x.safetensors"),
    "does not hold it": lambda folder: point_index_at(folder, first_shard(folder).name),
    "no output head": remove_head,
    "not valid JSON": lambda folder: (folder / "config.json").write_text("{"),
    "no config.json": lambda folder: (folder / "config.json").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_source(saved, keepset, tmp_path, message):
    source = copy_of(saved(max_shard_size="600KB"), tmp_path / "source")
    DAMAGE[message](source)
    with pytest.raises(logitsurgery.SurgeryError, match=message):
        logitsurgery.prune(source, keepset=keepset, output=tmp_path / "out")
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rescue": True, "quantize": "w8a8"}, "excludes"),
        ({"quantize": "int3"}, "w4a16"),
        ({"quantize": "w4a16", "group_size": 48}, "48"),
        ({"quantize": "fp8", "symmetric": False}, "w4a16"),
        ({"calibration": "x"}, "need --quantize"),
        ({"fill": "zero"}, "finite"),
        ({"keep_all": True}, "exclude"),
        ({"device": "abacus"}, "--device"),
    ],
)
def test_bad_options(saved, keepset, tmp_path, options, message):
    with pytest.raises(logitsurgery.SurgeryError, match=message):
        logitsurgery.prune(saved(), keepset=keepset, output=tmp_path / "out", **options)
    assert not os.listdir(tmp_path)


def test_existing_output_and_output_inside_the_source(saved, keepset, tmp_path):
    with pytest.raises(logitsurgery.SurgeryError, match="already exists"):
        logitsurgery.prune(saved(), keepset=keepset, output=tmp_path)
    with pytest.raises(logitsurgery.SurgeryError, match="never written to"):
        logitsurgery.prune(saved(), keepset=keepset, output=saved() / "pruned")


def test_keepset_of_another_tokenizer_of_the_same_size(saved, texts, tmp_path):
    other = copy_of(saved(), tmp_path / "other")
    tiny.tokenizer(seed=1).save_pretrained(other)
    logitsurgery.build_keepset(other, corpus=texts.seen, size=512, output=tmp_path / "keepset.json")
    with pytest.raises(logitsurgery.SurgeryError, match="another tokenizer"):
        logitsurgery.prune(saved(), keepset=tmp_path / "keepset.json", output=tmp_path / "out")


def test_dry_run_writes_nothing_and_foretells_the_size(saved, keepset, tmp_path):
    source, options = saved("qwen3"), {"keepset": keepset, "output": tmp_path / "out"}
    plan = logitsurgery.prune(source, **options, dry_run=True)
    assert plan.dry_run and not os.listdir(tmp_path)
    logitsurgery.prune(source, **options)
    sizes = [
        sum(file.stat().st_size for file in folder.rglob("*.safetensors")) for folder in (source, tmp_path / "out")
    ]
    assert plan.added_bytes == pytest.approx(sizes[1] - sizes[0], abs=1500)


@pytest.mark.parametrize("room", [100, 300_000, 1_000_000])
def test_running_out_of_room(saved, keepset, tmp_path, room):
    source, limits = saved(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(logitsurgery.SurgeryError, match="Can't write"):
            logitsurgery.prune(source, keepset=keepset, output=tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not os.listdir(tmp_path)


KILLED_AT_EACH_WRITE = """
import os, signal, sys
from pathlib import Path
import logitsurgery

source, keepset, folder = sys.argv[1:]
logitsurgery.prune(source, keepset=keepset, output=f"{folder}/out", dry_run=True)
for fatal in range(1, 100):
    if not (child := os.fork()):
        def count_down(event, arguments, left=[fatal]):
            if event == "open" and folder in str(arguments[0]) and arguments[2] & (os.O_WRONLY | os.O_RDWR):
                left[0] -= 1
                if not left[0]:
                    os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(count_down)
        logitsurgery.prune(source, keepset=keepset, output=f"{folder}/out")
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print(code, len(list(Path(folder).rglob("config.json"))), Path(folder, "out").exists(), flush=True)
    if code == 0:
        break
"""


def test_a_kill_at_each_write_leaves_nothing_that_loads_and_the_next_run_cleans_up(saved, keepset, tmp_path):
    command = [sys.executable, "-c", KILLED_AT_EACH_WRITE, saved(max_shard_size="600KB"), keepset, tmp_path]
    run = subprocess.run(
        command, capture_output=True, text=True, check=True, env={**os.environ, "OMP_NUM_THREADS": "1"}
    )
    *killed, finished = run.stdout.splitlines()
    assert len(killed) > 8 and set(killed) == {f"{-signal.SIGKILL} 0 False"}
    assert finished == "0 1 True" and os.listdir(tmp_path) == ["out"]


def test_two_runs_cannot_share_an_output(saved, keepset, tmp_path):
    with staged_folder(tmp_path / "out") as partial:
        (partial / "mine").touch()
        with pytest.raises(logitsurgery.SurgeryError, match="Another process"):
            logitsurgery.prune(saved(), keepset=keepset, output=tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["mine"]
