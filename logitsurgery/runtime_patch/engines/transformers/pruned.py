"""Loads a checkpoint that stores K rows in transformers: a pruned checkpoint, or a rescued checkpoint of format 1."""

import functools
import os
import shutil
import weakref
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from logitsurgery.errors import SurgeryError
from logitsurgery.runtime_patch.engines.common.contract import refusal
from logitsurgery.runtime_patch.engines.transformers import contract
from logitsurgery.runtime_patch.engines.transformers.guidance import mended
from logitsurgery.runtime_patch.engines.transformers.pruned_head import PrunedHead
from logitsurgery.runtime_patch.engines.transformers.sealed_rows import WAY_OUT
from logitsurgery.runtime_patch.format.config import levels
from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.format.marker import KEY, Marker
from logitsurgery.runtime_patch.heads.choose import HeadChoice
from logitsurgery.runtime_patch.heads.pruned import Scatter, announce

_CHECKED_HEADS: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def attach_short_head(model: Any, choice: HeadChoice, missing_keys: set[str]) -> None:
    """Make the head that was just loaded return V logits."""
    head = model.get_output_embeddings()
    name = next(name for name, module in model.named_modules() if module is head)
    lost = [key for key in missing_keys if key.startswith(f"{name}.")]
    if lost:
        raise SurgeryError(f"{choice.name} does not hold {', '.join(lost)}. Prune the source model again.")
    marker = choice.pruned
    if marker is None:
        _restore_original_head(head, model.get_input_embeddings(), choice)
        return
    device = next(head.parameters()).device
    if device.type == "meta" and (breach := contract.TRANSFORMERS.breach(contract.OFFLOADED)):
        raise refusal(choice.name, breach)
    scatter = Scatter(marker, "cpu" if device.type == "meta" else device)
    if marker.drops_tokens:
        model.set_submodule(name, PrunedHead(head, scatter))
        model.has_pruned_head = True
        model.needs_remask = _revives_dropped_tokens(model, scatter)
    else:  # The head is only quantized, so row i is still token i. `scatter` tells rescue to leave the head alone.
        head.scatter = scatter
    announce(choice.name, marker, head)


def _restore_original_head(head: Any, embedding: Any, choice: HeadChoice) -> None:
    if head.weight.is_meta:
        raise SurgeryError(f"The head of {choice.name} can't be offloaded. Prune the source model again with --rescue.")
    for name, kept in list(head.named_parameters()):
        whole = choice.as_loaded(kept.detach()).to(kept)
        is_embedding = embedding.weight.device == whole.device and torch.equal(embedding.weight, whole)
        setattr(head, name, embedding.weight if is_embedding else nn.Parameter(whole))
    head.out_features = len(head.weight)


@torch.no_grad()
def _revives_dropped_tokens(model: Any, scatter: Scatter) -> bool:
    """Whether the model turns a dropped token's -inf into a finite number, as Gemma's soft cap does."""
    ids = torch.zeros((1, 2), dtype=torch.int64, device=model.get_input_embeddings().weight.device)
    try:
        return not scatter.survives(model(input_ids=ids, use_cache=False, return_dict=True).logits)
    except Exception:  # The model may need other inputs, or be offloaded. Masking again is always right.
        return True


def with_short_head(base: Any, marker: Marker, files: ModelFiles) -> Any:
    """A subclass of `base` whose head has K rows, so that `from_pretrained` and quantizers see the stored shapes."""

    class Pruned(base):
        needs_remask = False
        has_pruned_head = False  # Set once a head that drops tokens has been attached.
        get_parameter = _get_parameter

        def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
            for level in (*levels(config), config.get_text_config()):
                level.tie_word_embeddings = False
                setattr(level, KEY, marker.to_block())
            super().__init__(config, *args, **kwargs)
            full = self.get_output_embeddings()
            if not isinstance(full, nn.Linear) or full.out_features != marker.full_vocab:
                raise SurgeryError(f"{base.__name__} has no linear head of {marker.full_vocab} rows to replace.")
            short = nn.Linear(
                full.in_features, marker.kept, full.bias is not None, full.weight.device, full.weight.dtype
            )
            self.set_submodule(next(name for name, module in self.named_modules() if module is full), short)

        @functools.wraps(base.forward)  # `generate` reads the signature.
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            _check_head(self, marker.full_vocab)
            output = super().forward(*args, **kwargs)
            return _remask(self, output, kwargs) if self.needs_remask else output

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            _check_head(self, marker.full_vocab)  # A kernel library may have patched in a `forward` of its own.
            output = super().__call__(*args, **kwargs)
            logits = getattr(output, "logits", None)
            if self.has_pruned_head and isinstance(logits, Tensor) and logits.shape[-1] == marker.kept:
                raise SurgeryError(f"This model's forward pass went round its pruned head. {WAY_OUT}")
            return output

        def _get_logits_processor(self, *args: Any, **kwargs: Any) -> Any:
            processors = super()._get_logits_processor(*args, **kwargs)
            return mended(processors, marker) if self.has_pruned_head else processors

        def __reduce__(self) -> tuple[Any, ...]:
            return _new_pruned, (base, marker, files), self.__getstate__()

        def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
            raise SurgeryError(f"A pruned head can't be resized. Resize the source model, then prune it. {WAY_OUT}")

        def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
            if marker.rescue or getattr(self, "hf_quantizer", None):
                raise SurgeryError(
                    "save_pretrained would lose this model's rescue or quantization tensors. Copy the checkpoint's "
                    "folder instead, or save the unpruned model and prune that."
                )
            super().save_pretrained(save_directory, *args, **kwargs)
            _copy_keepset(files, Path(save_directory, "keepset.json"))

    if marker.rescue:  # Format 1 gets its whole head back, and rescue needs transformers' own forward pass.
        del Pruned.forward, Pruned.__call__, Pruned._get_logits_processor
    # transformers finds weight renames, losses and the saved `architectures` by the class's name and module.
    Pruned.__name__, Pruned.__qualname__, Pruned.__module__ = base.__name__, base.__qualname__, base.__module__
    return Pruned


def _get_parameter(model: Any, target: str) -> nn.Parameter:
    """`Module.get_parameter`, which also finds a pruned head's rows by their key in `state_dict`."""
    path, _, name = target.rpartition(".")
    owner = model.get_submodule(path)
    return owner.get_parameter(name) if isinstance(owner, PrunedHead) else nn.Module.get_parameter(model, target)


def _copy_keepset(files: ModelFiles, target: Path) -> None:
    keepset = files.find("keepset.json")
    if keepset and not (target.exists() and target.samefile(keepset)):
        shutil.copyfile(keepset, target)


def _new_pruned(base: Any, marker: Marker, files: ModelFiles) -> Any:
    """An empty pruned model for pickle, which can't find the subclass by its name."""
    return object.__new__(with_short_head(base, marker, files))


def _check_head(model: Any, vocab: int) -> None:
    """A module that has taken the pruned head's place must still give one logit for each token."""
    head = model.get_output_embeddings()
    if not model.has_pruned_head or isinstance(head, PrunedHead) or head in _CHECKED_HEADS:
        return
    like = next(head.parameters(), model.get_input_embeddings().weight)
    dtype = like.dtype if like.is_floating_point() else model.dtype
    hidden = getattr(head, "in_features", None) or model.config.get_text_config().hidden_size
    try:
        with torch.no_grad():
            width = head(torch.zeros((1, 1, hidden), dtype=dtype, device=like.device)).shape[-1]
        outcome = f"returns {width} logits for {vocab} tokens"
    except Exception as error:  # An adapter for K rows fails to add its output to V logits, for example.
        width, outcome = None, f"fails ({error})"
    if width != vocab:
        raise SurgeryError(
            f"This model's pruned head was replaced by a {type(head).__name__}, which {outcome}. {WAY_OUT}"
        )
    _CHECKED_HEADS.add(head)


def _remask(model: Any, output: Any, call: dict[str, Any]) -> Any:
    """Mask the dropped tokens again in a model's output, and recompute the loss."""
    labels = call.get("labels")
    as_tuple = isinstance(output, tuple)
    logits = output[labels is not None] if as_tuple else output.logits
    scatter = next((one for one in model.get_output_embeddings().modules() if isinstance(one, Scatter)), None)
    if scatter is None:  # A head with all its rows has taken the pruned head's place.
        return output
    logits = scatter.remask(logits)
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
