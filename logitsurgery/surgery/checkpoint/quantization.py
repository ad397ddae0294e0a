"""A checkpoint's `quantization_config`: what it says of the head, and how to add a quantized head to it."""

import copy
import re
from typing import Any

from logitsurgery.errors import SurgeryError, first_line
from logitsurgery.runtime_patch.format.config import levels
from logitsurgery.surgery.checkpoint.folder import Checkpoint
from logitsurgery.surgery.checkpoint.schemes import Scheme
from logitsurgery.surgery.io.storage import read_json_object

_KEYS = ("quantization_config", "compression_config")
_GROUP = "lm_head"


def _config_of(config: dict[str, Any]) -> dict[str, Any]:
    return next((level[key] for level in levels(config) for key in _KEYS if level.get(key)), {})


def body_method(checkpoint: Checkpoint) -> str | None:
    """The library that quantized the checkpoint, or None."""
    config = _config_of(checkpoint.config)
    if "hf_quant_config.json" in checkpoint.files or "modelopt" in str(
        (config.get("quant_method"), config.get("producer"))
    ):
        return "modelopt"
    if config:
        return str(config.get("quant_method", "an unnamed method")).replace("_", "-")
    if "quantize_config.json" in checkpoint.files:
        return "gptq"
    return "awq" if "quant_config.json" in checkpoint.files else None


def only_head_is_quantized(checkpoint: Checkpoint) -> bool:
    return (_config_of(checkpoint.config).get("config_groups") or {}).keys() == {_GROUP}


def body_bits(checkpoint: Checkpoint) -> int:
    """A rough number of bits for each quantized weight, for estimates made from a config alone."""
    config = _config_of(checkpoint.config)
    if "hf_quant_config.json" in checkpoint.files:
        config = {**read_json_object(checkpoint.folder / "hf_quant_config.json").get("quantization", {}), **config}
    widths = [
        (group.get("weights") or {}).get("num_bits", 16) for group in (config.get("config_groups") or {}).values()
    ]
    named = str((config.get("quant_method"), config.get("quant_algo"))).lower()
    return int(config.get("bits") or min(widths, default=4 if "fp4" in named else 8))


def head_bits(checkpoint: Checkpoint) -> int | None:
    """The bits of each of the head's weights, or None unless the config names the head as quantized."""
    groups = (_config_of(checkpoint.config).get("config_groups") or {}).values()
    named = (group for group in groups if any(_matches(target, "lm_head") for target in group.get("targets", ())))
    return next((group["weights"]["num_bits"] for group in named), None)


def _matches(pattern: str, name: str) -> bool:
    from compressed_tensors.utils.match import match_name

    return match_name(name, pattern)


def _names(head: str) -> list[str]:
    """The names that engines may give to the head that is stored as `head`."""
    leaf = head.rpartition(".")[2]
    return [head, leaf, "lm_head", f"language_model.{leaf}"]


def head_scheme(checkpoint: Checkpoint, head: str) -> Any:
    """The compressed-tensors scheme of the stored head. A group that names the head wins over a group for `Linear`."""
    from compressed_tensors.quantization import QuantizationScheme

    config = _config_of(checkpoint.config)
    groups = [group for group in (config.get("config_groups") or {}).values() if isinstance(group, dict)]
    for names in (_names(head), ["Linear"]):
        for group in groups:
            if any(_matches(target, name) for target in group.get("targets", ()) for name in names):
                try:
                    return QuantizationScheme.model_validate(
                        {**group, "format": group.get("format") or config["format"]}
                    )
                except (ValueError, KeyError) as error:
                    raise SurgeryError(
                        f"Can't read the head's scheme in {checkpoint.name}: {first_line(error)}"
                    ) from error
    return None


def check_quantizable(checkpoint: Checkpoint) -> None:
    method = body_method(checkpoint)
    if method not in (None, "compressed-tensors"):
        raise SurgeryError(
            f"The body of {checkpoint.name} is quantized with {method}, and engines take one method a checkpoint, so "
            "--quantize can't add a compressed-tensors head. Prune without --quantize, use --rescue, or start from "
            "a dense or compressed-tensors release."
        )
    config = _config_of(checkpoint.config)
    unpacked = config and config.get("quantization_status", "compressed") != "compressed"
    if unpacked or config.get("transform_config") or config.get("sparsity_config"):
        raise SurgeryError(
            f"{checkpoint.name} uses compressed-tensors with transforms, sparsity or uncompressed weights, beside "
            "which a quantized head is not supported. Prune without --quantize."
        )


def with_quantized_head(config: dict[str, Any], scheme: Scheme, head: str) -> dict[str, Any]:
    """The model's config with a group for the head, beside whatever the body has."""
    config = copy.deepcopy(config)
    leaf = head.rpartition(".")[2]
    # By pattern: engines put their own prefixes before the name, and `Linear` does not match their head class.
    pattern = ".*lm_head$" if leaf == "lm_head" else f"(.*\\.)?(lm_head|{re.escape(leaf)})$"
    body = _config_of(config) or {"quant_method": "compressed-tensors", "ignore": [f"re:^(?!{pattern}).*"]}

    def sparing_head(entries: list[str]) -> list[str]:
        def hits(entry: str) -> bool:
            return any(_matches(entry, name) for name in _names(head))

        kept = (entry for entry in entries if entry != f"re:{pattern}" and (entry.startswith("re:") or not hits(entry)))
        return [f"re:(?!{pattern})(?:{entry[3:]})" if hits(entry) else entry for entry in kept]

    groups = {}
    for name, group in (body.get("config_groups") or {}).items():
        if not isinstance(group, dict):
            raise SurgeryError(
                f"The quantization group {name} is a preset's name. Save the model with its full scheme."
            )
        if targets := sparing_head(group["targets"]):
            groups[name] = {**group, "targets": targets, "format": group.get("format") or body["format"]}
    groups = {
        _GROUP: scheme.config_group(f"re:{pattern}"),
        **{f"{k}_body" if k == _GROUP else k: g for k, g in groups.items()},
    }
    formats = {group["format"] for group in groups.values()}
    merged = {
        **body,
        "config_groups": groups,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "ignore": sparing_head(body.get("ignore") or []),
        "quantization_status": "compressed",
    }
    for level in levels(config):
        removed = [level.pop(key, None) for key in _KEYS]
        if level is config or any(removed):
            level["quantization_config"] = merged
    return config
