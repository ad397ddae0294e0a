"""Finds the GGUF file of an Ollama model by its name. A manifest names the file, which is a blob with no suffix."""

import os
import re
from pathlib import Path

from logitsurgery.errors import SurgeryError
from logitsurgery.surgery.io.storage import read_json_object

_NAME = re.compile(r"(?:(?:(\w[\w.:-]*)/)?(\w[\w-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?")
_DEFAULTS = ("registry.ollama.ai", "library", None, "latest")  # The host, the namespace, the model and the tag.
_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # A user's own, and that of the systemd service.


def ollama_blob(name: str, may_be_hub_id: bool = False) -> Path | None:
    """None if `name` is a local path, or no model of Ollama's. With `may_be_hub_id`, `owner/model` needs a tag."""
    match = _NAME.fullmatch(name)
    if not match or os.path.exists(name) or (may_be_hub_id and match[2] and not (match[1] or match[4])):
        return None
    wanted = Path(*(part or str(default) for part, default in zip(match.groups(), _DEFAULTS, strict=True)))
    named_store = os.environ.get("OLLAMA_MODELS")
    stores = [Path(os.path.expanduser(store)) for store in ([named_store] if named_store else _STORES)]
    for store in filter(os.path.isdir, stores):
        for manifest in store.glob("manifests/*/*/*/*"):
            if str(manifest.relative_to(store / "manifests")).lower() == str(wanted).lower():
                return store / "blobs" / _blob_in(manifest, name)
    if match[4]:
        raise SurgeryError(
            f"{name} is no file, and Ollama has no such model in {' or '.join(map(str, stores))}. Pull it, or name "
            "Ollama's folder in OLLAMA_MODELS."
        )
    return None


def _blob_in(manifest: Path, name: str) -> str:
    layers = read_json_object(manifest).get("layers")
    for layer in layers if isinstance(layers, list) else ():
        is_model = isinstance(layer, dict) and layer.get("mediaType") == "application/vnd.ollama.image.model"
        if is_model and re.fullmatch(r"sha256[:-][0-9a-fA-F]{64}", str(layer.get("digest"))):
            return layer["digest"].replace(":", "-")
    raise SurgeryError(f"Ollama's model {name} has no GGUF file on this machine: {manifest} names none.")
