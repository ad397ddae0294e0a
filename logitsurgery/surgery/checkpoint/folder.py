"""A model that the user named, as a folder or a Hub id: its config, its files and its tensor headers."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from logitsurgery.errors import SurgeryError, first_line
from logitsurgery.runtime_patch.format.config import setting
from logitsurgery.runtime_patch.format.files import INDEX, SINGLE, reads_index, stays_inside
from logitsurgery.runtime_patch.format.limits import (
    MAX_SMALL_FILE,
    check_size,
    check_vocab,
)
from logitsurgery.runtime_patch.format.marker import Marker, read_marker
from logitsurgery.surgery.checkpoint.sentencepiece_model import read_sentencepiece
from logitsurgery.surgery.checkpoint.tensors import Stored, read_header
from logitsurgery.surgery.io.progress import announce, stage
from logitsurgery.surgery.io.storage import read_json_object
from logitsurgery.surgery.options.fields import PathLike

_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_WEIGHTS = (".safetensors", ".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite", *_PICKLES)
# Other runtimes' copies of the model. An engine that found one would load the unpruned head, or a mixture.
_OTHER_COPIES = ("onnx", "original", "metal", "coreml", "openvino", "runs", "params.json", "__pycache__")
# Weights beside the model's own, such as a drafter's. `model.fp16.safetensors` and the like are copies of the model.
_EXTRA_WEIGHTS = re.compile(r"(?!consolidated|(pytorch_)?model(-\d|\.))([^/]+|\d+_\w+/[^/]+)\.safetensors")
_NEEDED_FILES = ["*config.json", "token*", "*_tokens*.json", "chat_template*", "*.py"]  # Needed beside weights.
_TOKENIZER_FILES = re.compile(
    r"(tokenizer|vocab|merges|added_tokens|special_tokens|chat_template)\w*\.(json|model|txt|jinja)"
)


def is_side_file(name: str) -> bool:
    """Whether a file is no weight: a tokenizer, a template, a licence and so on."""
    path = PurePosixPath(name)
    foreign = path.parts[0] in _OTHER_COPIES or any(part.startswith(".") for part in path.parts)
    return not foreign and not name.endswith((*_WEIGHTS, ".index.json"))


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str  # An absolute path, or a Hub id.
    folder: Path  # For a Hub id, a snapshot that holds the weights only after `with_weights`.
    files: tuple[str, ...]
    revision: str | None = None  # A Hub commit.
    trust_remote_code: bool = False
    has_weights: bool = True

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json_object(self.folder / "config.json")

    @cached_property
    def marker(self) -> Marker | None:
        return read_marker(self.config, f"{self.name}/config.json")

    @cached_property
    def hf_config(self) -> Any:
        """The config with its class's defaults filled in, or None if transformers does not know the model."""
        import transformers

        if self.config.get("model_type") not in transformers.CONFIG_MAPPING and not (
            self.trust_remote_code and "auto_map" in self.config
        ):
            return None
        try:
            return transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:  # Config classes validate in their own ways.
            raise SurgeryError(f"transformers can't read {self.name}/config.json: {first_line(error)}") from error

    def setting(self, *keys: str) -> Any:
        """The value of the first of `keys` that the language model's config has."""
        stated = setting(self.config, *keys)
        if stated is not None or self.hf_config is None:
            return stated
        return setting(self.hf_config.get_text_config(), *keys)

    @property
    def warnings(self) -> list[str]:
        """Warnings that every command which runs or changes the model should show."""
        own_class = (self.config.get("auto_map") or {}).get("AutoModelForCausalLM")
        if not own_class or self.trust_remote_code or self.hf_config is None:
            return []
        return [
            f"{self.name} has a model class of its own ({own_class}), and transformers' class stands in for it. If the "
            "two differ, the results do not hold for it. Pass --trust-remote-code to use its own."
        ]

    @cached_property
    def vocab_size(self) -> int:
        size = self.setting("vocab_size", "padded_vocab_size")
        if type(size) is not int or size < 1:
            raise SurgeryError(f"{self.name}/config.json gives no vocab_size. Is it a language model?")
        check_vocab(size, self.name)
        return size

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.config.get("is_encoder_decoder") or getattr(self.hf_config, "is_encoder_decoder", False))

    @property
    def context_length(self) -> int:
        """The longest input that the model takes. Recurrent models state no limit, and get 2**20."""
        return int(self.setting("max_position_embeddings", "n_positions", "max_target_positions") or 1 << 20)

    @cached_property
    def sentencepiece(self) -> Any:
        return read_sentencepiece(self.folder)

    @cached_property
    def piece_scores(self) -> dict[str, float]:
        """Each SentencePiece piece's score, by which an engine merges tokens. Empty for any other tokenizer."""
        return {piece.piece: piece.score for piece in self.sentencepiece.pieces} if self.sentencepiece else {}

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        for name in (name for name in self.files if _TOKENIZER_FILES.fullmatch(name)):
            check_size((self.folder / name).stat().st_size, MAX_SMALL_FILE, self.folder / name)
        # Left to itself, transformers prefers tekken.json to tokenizer.json wherever mistral-common is installed.
        return AutoTokenizer.from_pretrained(
            self.folder, trust_remote_code=self.trust_remote_code, mistral_format=False
        )

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        path = self.folder / "generation_config.json"
        return read_json_object(path) if path.exists() else {}

    @cached_property
    def index(self) -> dict[str, Any] | None:
        """The index of a sharded checkpoint's weights files, or None if the weights are in a single file."""
        if not reads_index(self.files.__contains__):
            return None
        index = read_json_object(self.folder / INDEX)
        weight_map = index.get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map or {*map(type, weight_map.values())} != {str}:
            raise SurgeryError(f"{self.name}/{INDEX} has no weight_map from tensor names to files.")
        return index

    @cached_property
    def companions(self) -> list[str]:
        """The files to carry over beside the weights files: side files, and weights that are no copy of the model."""
        folders = {name.rpartition("/")[0] + "/" for name in self.files if "/" in name and name.endswith(_WEIGHTS)}
        # A folder with weights and a config is another checkpoint, unless it is a sentence-transformers module.
        others = tuple(
            name for name in folders if f"{name}config.json" in self.files and "modules.json" not in self.files
        )
        wanted = [name for name in self.files if is_side_file(name) or _EXTRA_WEIGHTS.fullmatch(name)]
        wanted = [name for name in wanted if not name.startswith(others) and name not in self.weights_files]
        return [name for name in wanted if not self._repeats_the_model(name)]

    def _repeats_the_model(self, name: str) -> bool:
        """Whether the file `name` holds tensors with the same names as the model's, whatever the file is called."""
        if not self.has_weights or "/" in name or not name.endswith(".safetensors"):
            return False
        try:
            return not self.tensors.keys().isdisjoint(read_header(self.folder / name))
        except SurgeryError:  # No engine could load an unreadable file either.
            return False

    @property
    def stores_weights(self) -> bool:
        return any(name.endswith(_WEIGHTS) for name in self.files)

    @cached_property
    def weights_files(self) -> list[str]:
        if self.index is None:
            if SINGLE not in self.files and self.revision and self.has_weights and not self.stores_weights:
                raise SurgeryError(f"The cache has only the small files of {self.name}. Its weights need the Hub.")
            if SINGLE not in self.files:
                raise SurgeryError(_no_safetensors(self.name, self.files))
            return [SINGLE]
        weights_files = sorted(set(self.index["weight_map"].values()))
        for weights_file in weights_files:
            if not stays_inside(weights_file):
                raise SurgeryError(f"{self.name}/{INDEX} names {weights_file!r}, which lies outside the folder.")
            if weights_file not in self.files:
                raise SurgeryError(
                    f"{self.name}/{INDEX} names the shard {weights_file}, which is missing. Download it."
                )
        return weights_files

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        tensors: dict[str, Stored] = {}
        for weights_file in self.weights_files:
            header = read_header(self.folder / weights_file) if self.has_weights else self._remote_header(weights_file)
            if twice := header.keys() & tensors.keys():
                raise SurgeryError(f"{self.name} stores {min(twice)} in two shards. Save the model again.")
            tensors.update(header)
        for name, weights_file in self.index["weight_map"].items() if self.index else ():
            if name not in tensors or tensors[name].path != self.folder / weights_file:
                raise SurgeryError(f"{self.name}/{INDEX} puts {name} in {weights_file}, which does not hold it.")
        return tensors

    def _remote_header(self, weights_file: str) -> dict[str, Stored]:
        from huggingface_hub import parse_safetensors_file_metadata

        with _hub_errors(self.name):
            remote = parse_safetensors_file_metadata(self.name, weights_file, revision=self.revision).tensors
        return {
            name: Stored(
                info.dtype, tuple(info.shape), info.data_offsets[1] - info.data_offsets[0], self.folder / weights_file
            )
            for name, info in remote.items()
        }

    def with_weights(self) -> "Checkpoint":
        if self.has_weights:
            return self
        from huggingface_hub import hf_hub_download

        names = [*self.weights_files, *filter(_EXTRA_WEIGHTS.fullmatch, self.companions)]
        if self.marker and self.marker.rescue and self.marker.rescue.file:
            names.append(self.marker.rescue.file)
        with _hub_errors(self.name), stage(f"Downloading the weights of {self.name}"):
            for name in names:
                hf_hub_download(self.name, name, revision=self.revision)
        return replace(self, has_weights=True)


def model_name(model: object) -> str:
    """A command's `model` argument as text."""
    if not isinstance(model, str | os.PathLike):
        raise SurgeryError(
            f"A command takes a model's folder or Hub id, and was given a {type(model).__name__}. Pass its "
            "name_or_path, or the folder that save_pretrained wrote. To speed up a loaded model, use "
            "logitsurgery.rescue(model)."
        )
    return os.fspath(model)


def open_checkpoint(model: PathLike, trust_remote_code: bool = False, revision: str | None = None) -> Checkpoint:
    """Open a folder, or fetch a Hub model's small files. No weight is read or downloaded yet."""
    name = model_name(model)
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        folder = path.resolve()
        checkpoint = Checkpoint(str(folder), folder, _list(folder), None, trust_remote_code)
    elif path.is_file():
        raise SurgeryError(_no_safetensors(name, (name,)) if name.endswith(".gguf") else f"{name} is no folder.")
    elif path.is_absolute() or name.startswith((".", "~")) or name.endswith("/") or name.count("/") > 1 or not name:
        raise SurgeryError(f"There is no model folder {name}.")
    else:
        checkpoint = _open_hub(name, trust_remote_code, revision)
    if "config.json" not in checkpoint.files:
        raise SurgeryError(_no_config(name, checkpoint.files))
    return checkpoint


def _no_config(name: str, files: tuple[str, ...]) -> str:
    if "adapter_config.json" in files:
        return (
            f"{name} is a PEFT adapter, not a whole model. Merge it into its base model first, or name the base model."
        )
    if any(file.endswith(".gguf") for file in files):
        return _no_safetensors(name, files)
    return f"{name} has no config.json."


def _open_hub(name: str, trust_remote_code: bool, revision: str | None) -> Checkpoint:
    from huggingface_hub import constants, hf_hub_download, model_info
    from huggingface_hub.errors import RevisionNotFoundError

    try:
        with _hub_errors(name):
            if constants.HF_HUB_OFFLINE:
                raise OSError("HF_HUB_OFFLINE is set, and it is not in the cache.")
            info = model_info(name, revision=revision)
    except SurgeryError as error:
        # The Hub is down or closed to us, but the model may have been downloaded before.
        cached = None if isinstance(error.__cause__, RevisionNotFoundError) else _open_cached(name, revision)
        if cached is None:
            raise
        if not constants.HF_HUB_OFFLINE:
            announce(f"The Hub did not answer for {name}, so the cached revision {cached.revision} is used.")
        return replace(cached, trust_remote_code=trust_remote_code)
    files = tuple(sibling.rfilename for sibling in info.siblings or ())
    if "config.json" not in files:
        raise SurgeryError(_no_config(name, files))
    with _hub_errors(name), stage(f"Downloading the small files of {name}"):
        # `snapshot_download` would list the files again, by a call that some mirrors of the Hub don't answer.
        for file in files:
            if file != "config.json" and (is_side_file(file) or file == INDEX):
                hf_hub_download(name, file, revision=info.sha)
        # The cache learns which commit a branch is at only from a file that is asked for by that branch. The config
        # comes last, so that a download that fails half way is never taken for the model.
        folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
    if folder.name != info.sha:
        raise SurgeryError(f"{name} changed on the Hub while it was read, or the Hub stopped answering. Try again.")
    return Checkpoint(name, folder, files, info.sha, trust_remote_code, has_weights=False)


def _open_cached(name: str, revision: str | None) -> Checkpoint | None:
    """Open a Hub model from the cache, or return None if it is not there. Raises if files are known to be missing."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    with _hub_errors(name):
        if not isinstance(try_to_load_from_cache(name, "config.json", revision=revision), str):
            return None
        folder = Path(
            snapshot_download(
                name, revision=revision, local_files_only=True, allow_patterns=_NEEDED_FILES, ignore_patterns="*/*"
            )
        )
    return Checkpoint(name, folder, _list(folder), folder.name)


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except SurgeryError:
        raise
    except Exception as error:  # The Hub client's errors share no base class with its HTTP library's.
        # The error's first line is often only a status code. Later lines say that a model is gated, for example.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise SurgeryError(f"{name} is no folder here, and the Hub can't give it: {cause}") from error


def _list(folder: Path) -> tuple[str, ...]:
    files: list[str] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "."]
        paths = (Path(parent, name) for name in names)
        files += (path.relative_to(folder).as_posix() for path in paths if path.is_file())
    return tuple(sorted(files))


def _no_safetensors(name: str, files: tuple[str, ...]) -> str:
    if any(file.endswith(".gguf") for file in files):
        return (
            f"{name} holds GGUF weights. A GGUF file can be trimmed with `prune FILE --trim`, and rescued with `run`. "
            "For anything else, use the model's safetensors release."
        )
    if any(file.endswith(_PICKLES) for file in files) and not any(file.endswith(".safetensors") for file in files):
        return f"{name} holds only pickle weights, which can run code. Convert them to safetensors first."
    return f"{name} has neither {SINGLE} nor {INDEX}."
