"""Loads a pruned checkpoint in transformers, with a head whose output is V wide."""

import copy
import functools
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.format.marker import KEY, NO_STOCK_LOAD, Marker
from logitsurgery.runtime_patch.format.pck04 import find_marker
from logitsurgery.runtime_patch.heads.pruned import Scatter
from logitsurgery.runtime_patch.rescue import Rescue, load_rescue

_HUB_OPTIONS = ("revision", "cache_dir", "token", "subfolder")


def load_model(path: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Load a checkpoint, pruned or not, as a transformers model whose `lm_head` and `logits` are V wide.

    `path` is a folder or a Hub id. `kwargs` (`dtype`, `device_map`, ...) go to `from_pretrained`.
    """
    hub: dict[str, Any] = {key: kwargs[key] for key in _HUB_OPTIONS if kwargs.get(key) is not None}
    files = ModelFiles(os.fspath(path), **hub)
    kwargs["trust_remote_code"] = bool(kwargs.get("trust_remote_code"))
    access = hub | {key: kwargs[key] for key in ("trust_remote_code", "local_files_only") if key in kwargs}
    config = transformers.AutoConfig.from_pretrained(files.model, **access)
    base = model_class(config, files.model, **access)
    marker = find_marker(config, files)
    if marker and (kwargs.get("ignore_mismatched_sizes") or kwargs.get("tie_word_embeddings")):
        raise SurgeryError("ignore_mismatched_sizes and tie_word_embeddings would replace the pruned head. Omit them.")

    if isinstance(given := kwargs.get("config"), transformers.PreTrainedConfig):
        if getattr(given, "transformers_weights", None) == NO_STOCK_LOAD:
            kwargs["config"] = copy.deepcopy(given)
            del kwargs["config"].transformers_weights
    elif getattr(config, "transformers_weights", None) == NO_STOCK_LOAD:
        kwargs["transformers_weights"] = None
    wants_info = kwargs.pop("output_loading_info", False)
    build = _with_short_head(base, marker, files) if marker else base
    model, info = build.from_pretrained(files.model, output_loading_info=True, **kwargs)
    _decompress(model)
    if marker:
        _attach(model, marker, files, info["missing_keys"])
    return (model, info) if wants_info else model


def _decompress(model: Any) -> None:
    """compressed-tensors would do this in the first forward pass, but `lm_head` may be called before one."""
    if not hasattr(model, "ct_decompress_hook"):
        return
    model.hf_quantizer.compressor.decompress_model(model)
    dtype = model.get_input_embeddings().weight.dtype
    for module in model.modules():
        if isinstance(module, nn.Linear) and hasattr(module, "quantization_scheme") and module.weight.dtype != dtype:
            weight = module.weight.to(dtype)  # NVFP4 always decompresses to bf16
            del module.weight  # or else the library copies into the old tensor
            module.weight = nn.Parameter(weight, requires_grad=False)


def _attach(model: Any, marker: Marker, files: ModelFiles, missing_keys: set[str]) -> None:
    head = model.get_output_embeddings()
    name = next(name for name, module in model.named_modules() if module is head)
    if lost := [key for key in missing_keys if key.startswith(f"{name}.")]:
        raise SurgeryError(f"{files.model} does not hold {', '.join(lost)}. Prune the source model again.")
    if isinstance(head, RescuedLinear):
        head.origin = (marker, files, model.get_input_embeddings())
        if not head.weight.is_meta:
            head.packed_rescue()
    else:
        device = next(head.parameters()).device
        head.scatter = Scatter(marker, "cpu" if device.type == "meta" else device)
        head.register_forward_hook(_scatter_output)


def model_class(config: Any, path: str, trust_remote_code: bool = False, **hub: Any) -> Any:
    """The generating class that the checkpoint was saved from."""
    remote = (getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM")
    if remote and trust_remote_code:
        return transformers.dynamic_module_utils.get_class_from_dynamic_module(remote, path, **hub)
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if named is not None and named.can_generate():
            return named
    for mapping in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    raise SurgeryError(f"transformers has no language model for {path} (model_type {config.model_type!r}).")


class RescuedLinear(nn.Linear):
    """Holds the K kept rows and returns V logits."""

    origin: tuple[Marker, ModelFiles, nn.Module]  # in a tuple, so that the embedding is no submodule
    rescue: Rescue

    def packed_rescue(self) -> Rescue:
        """The screen's layout differs by device, so it is packed again after `model.to(...)`."""
        device = self.weight.device
        rescue = getattr(self, "rescue", None)
        if rescue is None or rescue.screen.device_type != device.type or rescue.rows.device != device:
            self.rescue = load_rescue(*self.origin, device, self.weight.dtype)
            self.rescue.always_screen = rescue is not None and rescue.always_screen
        return self.rescue

    def forward(self, input: Tensor) -> Tensor:
        return self.packed_rescue()(input, super().forward)


def _scatter_output(head: Any, _inputs: Any, logits: Tensor) -> Tensor:
    return head.scatter(logits)


def _with_short_head(base: Any, marker: Marker, files: ModelFiles) -> Any:
    """A subclass that builds K rows, so that `from_pretrained` and its quantizers see the stored shapes."""

    class Pruned(base):
        def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
            for level in (config, config.get_text_config()):
                level.tie_word_embeddings = False
                setattr(level, KEY, marker.to_block())
            super().__init__(config, *args, **kwargs)
            full = self.get_output_embeddings()
            if not isinstance(full, nn.Linear) or full.out_features != marker.full_vocab:
                raise SurgeryError(f"{base.__name__} has no linear head of {marker.full_vocab} rows to replace.")
            linear = RescuedLinear if marker.rescue else nn.Linear
            short = linear(full.in_features, marker.kept, full.bias is not None, full.weight.device, full.weight.dtype)
            self.set_submodule(next(name for name, module in self.named_modules() if module is full), short)

        @functools.wraps(base.forward)  # `generate` reads the signature
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            output = super().forward(*args, **kwargs)
            return _remask(self, output, kwargs) if marker.drops_tokens else output

        def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
            raise SurgeryError("A pruned head can't be resized. Resize the source model, then prune it.")

        def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
            if marker.rescue or getattr(self, "hf_quantizer", None):
                raise SurgeryError(
                    "save_pretrained would lose this model's rescue or quantization tensors. Copy the checkpoint's "
                    "folder instead, or save the unpruned model and prune that."
                )
            keepset = files.find("keepset.json")
            super().save_pretrained(save_directory, *args, **kwargs)
            target = Path(save_directory, "keepset.json")
            if keepset and not (target.exists() and target.samefile(keepset)):
                shutil.copyfile(keepset, target)

    # transformers finds weight renames, losses and the saved `architectures` by these.
    Pruned.__name__, Pruned.__qualname__, Pruned.__module__ = base.__name__, base.__qualname__, base.__module__
    return Pruned


def _remask(model: Any, output: Any, call: dict[str, Any]) -> Any:
    """Gemma and others cap their logits after the head, which turns -inf into a finite number."""
    labels = call.get("labels")
    as_tuple = isinstance(output, tuple)
    logits = output[labels is not None] if as_tuple else output.logits
    logits = model.get_output_embeddings().scatter.remask(logits)
    changed = {"logits": logits}
    if labels is not None:
        # The model's own loss saw the capped values.
        extra = {key: call[key] for key in ("num_items_in_batch", "shift_labels") if key in call}
        loss = transformers.loss.loss_utils.ForCausalLMLoss(logits, torch.as_tensor(labels), logits.shape[-1], **extra)
        if (router_loss := getattr(output, "aux_loss", None)) is not None:
            loss = loss + getattr(model.config.get_text_config(), "router_aux_loss_coef", 0) * router_loss
        changed = {"loss": loss, **changed}
    if as_tuple:
        return (*changed.values(), *output[len(changed) :])
    for key, value in changed.items():
        output[key] = value
    return output
