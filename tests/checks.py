"""Reading and editing checkpoints with the safetensors library, and the invariants that every output must meet."""

import json
import re
import shlex
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from logitsurgery.runtime_patch.engines.transformers.rescue import rescue_of

IDS = torch.tensor([[5, 300, 20, 700, 9, 512, 77]])
# For tests of the other gates. The tiny corpora are short, and the tiny models copy nothing.
SHORT_AND_NO_COPIES = ("--min-positions", 1, "--max-copy-misses", 1)


def tensors_of(folder):
    return {name: t.clone() for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


def same_bytes(first, second):
    as_bytes = [tensor.contiguous().reshape(-1).view(torch.uint8) for tensor in (first, second)]
    return (first.dtype, first.shape) == (second.dtype, second.shape) and torch.equal(*as_bytes)


def read(path):
    return json.loads(path.read_text())


def copy_of(folder, target):
    return shutil.copytree(folder, target)


def edit_json(path, change):
    value = read(path)
    change(value)
    path.write_text(json.dumps(value))


def edit_tensors(folder, change, file="model.safetensors"):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / file).items()}
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / file, {"format": "pt"})


def stock(folder, **options):
    """The model as transformers alone loads it."""
    return getattr(transformers, read(folder / "config.json")["architectures"][0]).from_pretrained(folder, **options)


@torch.no_grad()
def logits_of(model, ids=IDS):
    return model(input_ids=ids).logits[0].float()


def screen_of(model):
    """A transformers model's rescued head, or None."""
    state = rescue_of(model)
    return state.screened.rescue.head if state and state.screened else None


def used_screen(model):
    """Whether the last call of the head went through the screen."""
    return screen_of(model).rescored is not None


def check_checkpoint(source, output, keep_ids):
    """Everything but the head is the source's, and the parts agree. Returns the head's tensors by suffix."""
    config, before, after = read(output / "config.json"), tensors_of(source), tensors_of(output)
    prefix = config["logitsurgery"]["head"] + "."
    body = {name for name in before if not name.startswith(prefix)}
    assert body == {name for name in after if not name.startswith(prefix)}
    assert all(same_bytes(before[name], after[name]) for name in body)

    original = read(source / "config.json")
    for ours, theirs in (
        (config, original),
        (config.get("text_config", config), original.get("text_config", original)),
    ):
        assert ours["tie_word_embeddings"] is False
        assert ours["logitsurgery"] == config["logitsurgery"]
        changed = {key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)}
        changed -= {"transformers_weights", "quantization_config"} if "quantization_config" in config else set()
        assert changed <= {"logitsurgery", "tie_word_embeddings", "text_config"}
    assert read(output / "keepset.json")["keep_ids"] == list(keep_ids)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        assert (output / name).read_bytes() == (source / name).read_bytes()
    if (index := output / "model.safetensors.index.json").exists():
        stored = {name: file.name for file in output.glob("*.safetensors") for name in load_file(file)}
        assert read(index)["weight_map"] == stored
        assert read(index)["metadata"]["total_size"] == sum(tensor.nbytes for tensor in after.values())
    return {name.removeprefix(prefix): tensor for name, tensor in after.items() if name.startswith(prefix)}


def run_printed(cli, line, code=0):
    """Runs a printed command line as a shell would. Returns the last command's JSON, whose exit code is `code`."""
    commands = [shlex.split(part) for part in line.split(" && ")]
    assert {words[0] for words in commands} == {"logitsurgery"}
    for words in commands[:-1]:
        cli(*words[1:])
    return cli(*commands[-1][1:], "--json", code=code)


def assert_no_absolute_path(folder, *files):
    """None of these files, nor any text file in these folders, names `folder` or the folder around it."""
    for path in files:
        for file in [path] if path.is_file() else [*path.glob("*.json"), *path.glob("*.md")]:
            assert not re.search(rf"(?<![\w.]){re.escape(str(folder.parent))}", file.read_text()), file
