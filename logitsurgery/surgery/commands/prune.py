"""`prune`: check everything, then write a checkpoint whose head has only the keepset's rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from logitsurgery.errors import SurgeryError, refuse_any
from logitsurgery.runtime_patch.format.marker import FILLS, Marker, RescueSpec
from logitsurgery.runtime_patch.int4 import screen_row_bytes
from logitsurgery.surgery.checkpoint import writer
from logitsurgery.surgery.checkpoint.quantization import check_quantizable, with_quantized_head
from logitsurgery.surgery.checkpoint.schemes import Scheme, choose_scheme
from logitsurgery.surgery.checkpoint.source import Source, open_source
from logitsurgery.surgery.checkpoint.stored_head import StoredHead, open_head, original_head, row_numbers
from logitsurgery.surgery.checkpoint.tensors import DTYPES
from logitsurgery.surgery.checkpoint.vocabulary import Vocabulary, load_vocabulary
from logitsurgery.surgery.corpus.corpus import CONTEXT, Corpus, Specs
from logitsurgery.surgery.corpus.options import ReadOptions
from logitsurgery.surgery.inference.runner import DTYPES as RUN_DTYPES
from logitsurgery.surgery.inference.runner import Placement, Runner
from logitsurgery.surgery.io.outputs import check_output, refuse_existing
from logitsurgery.surgery.io.storage import PathLike
from logitsurgery.surgery.keepset.exchange import read_keepset
from logitsurgery.surgery.keepset.keepset import Keepset
from logitsurgery.surgery.keepset.pins import required_tokens
from logitsurgery.surgery.quantize.calibrate import calibrate
from logitsurgery.surgery.quantize.head import build_screen, quantize_head

RESCUE_FILE = "logitsurgery/rescue.safetensors"  # in a subfolder, where no engine looks for weights
# SGLang's classes for these skip `lm_head.weight` whatever the config says.
_SGLANG_SKIPS_HEAD = ("gemma", "gemma2", "gemma3", "gemma3n", "cohere", "cohere2", "cohere2_moe", "gpt2", "gpt_bigcode")


@dataclass(frozen=True)
class PruneResult:
    output: str
    dry_run: bool
    source: str
    kind: str
    head: str
    kept: int
    full_vocab: int
    quantization: str | None
    calibration_tokens: int
    untied: bool
    head_bytes_before: int
    head_bytes_after: int
    rescue_bytes: int
    added_bytes: int
    rewritten: list[str]
    copied: list[str]
    warnings: list[str]


def prune(
    model: PathLike,
    *,
    keepset: PathLike | None = None,
    output: PathLike | None = None,
    keep_all: bool = False,
    quantize: str | None = None,
    group_size: int | None = None,
    symmetric: bool = True,
    calibration: Specs = (),
    calibration_tokens: int = 32768,
    fields: Sequence[str] = (),
    all_roles: bool = False,
    skip_bad_records: bool = False,
    encoding: str | None = None,
    rescue: bool = False,
    candidates: int | None = None,
    fill: str = "-inf",
    source_keepset: PathLike | None = None,
    dry_run: bool = False,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
) -> PruneResult:
    """Write a copy of `model` whose head has only the rows of `keepset` (by default `./keepset.json`)."""
    refuse_any(
        (keep_all and keepset is not None, "--keep-all and --keepset exclude each other."),
        (keep_all and not quantize, "--keep-all changes nothing without --quantize."),
        (rescue and quantize, "--rescue excludes --quantize, because the kept rows must be exact."),
        (rescue and fill != "-inf", "--fill does not apply to --rescue, whose logits are all finite."),
        (candidates is not None and (not rescue or candidates < 1), "--candidates takes 1 or more, with --rescue."),
        (not quantize and (calibration or group_size is not None or not symmetric), _NEEDS_SCHEME),
        (calibration_tokens < 1, f"--calibration-tokens {calibration_tokens} must be 1 or more."),
        (fill not in FILLS, f"--fill {fill} is unknown. Use {' or '.join(FILLS)}."),
    )
    placement = Placement.choose(device, dtype)
    source = open_source(model, trust_remote_code)
    target = Path(output) if output is not None else _default_output(model, source)
    refuse_existing(target)
    check_output(target, (), source.folder)
    if quantize:
        check_quantizable(source)
    kept, vocabulary, warnings = _load_keepset(source, keepset, keep_all)
    reading = ReadOptions(fields=fields, all_roles=all_roles, skip_bad_records=skip_bad_records, encoding=encoding)
    corpus = Corpus(calibration, vocabulary or load_vocabulary(source), options=reading) if calibration else None
    source = source if dry_run and not source.marker else source.with_weights()

    head, held = _source_head(source, source_keepset)
    if keep_all:
        kept = replace(kept, keep_ids=tuple(held))
    rows = row_numbers(held, kept.keep_ids, source.name)
    scheme = choose_scheme(quantize, head.layout.hidden_size, group_size, symmetric) if quantize else None
    if len(rows) % 8 and (not scheme.symmetric if scheme else head.packs_zero_points):
        raise SurgeryError(f"Engines pack zero points 8 rows at a time, and K = {len(rows)}. Use a multiple of 8.")
    marker = Marker(
        kept.keep_ids,
        source.vocab_size,
        head.layout.head,
        fill,
        scheme.name if scheme else head.label and (source.marker.quantization if source.marker else head.label),
        _rescue_spec(source, head, len(rows), candidates or 32) if rescue else None,
        source.marker.source if source.marker else {"model": source.name, "revision": source.revision},
    )
    result = _plan(source, head, marker, scheme, target, warnings + _warnings(source, head, marker, scheme, corpus))
    if dry_run:
        return result

    config = source.config
    if scheme:
        statistics = None
        if corpus:
            windows = corpus.windows(calibration_tokens, min(CONTEXT, source.context_length))
            statistics = calibrate(Runner(source, placement), windows, kept.keep_ids, head.layout.hidden_size)
            notes = [*result.warnings, *corpus.warnings()]
            result = replace(result, calibration_tokens=statistics.positions, warnings=notes)
        tensors = quantize_head(head, rows, scheme, _model_dtype(source, head), statistics)
        config = with_quantized_head(config, scheme, head.layout.head)
    else:
        tensors = head.select(rows)
    config = writer.patched_config(config, marker)
    extra = {RESCUE_FILE: _rescue_tensors(head, marker)} if marker.rescue else {}
    writer.write_checkpoint(source, head.layout, writer.Surgery(tensors, config, kept.to_json(), extra), target)
    return replace(result, dry_run=False)


_NEEDS_SCHEME = "--calibration, --group-size and --asymmetric need --quantize."


def _default_output(model: PathLike, source: Source) -> Path:
    if source.revision:
        return Path(f"{source.name.rpartition('/')[2]}-pruned")
    folder = Path(model).expanduser()
    folder = source.folder if folder.name in ("", "..") else folder
    return folder.with_name(f"{folder.name}-pruned")


def _load_keepset(
    source: Source, path: PathLike | None, keep_all: bool
) -> tuple[Keepset, Vocabulary | None, list[str]]:
    """The keepset, checked against the tokenizer. One that names no tokenizer can do without."""
    if path is None and not keep_all and not Path("keepset.json").exists():
        raise SurgeryError("There is no keepset.json here. Run `logitsurgery build-keepset` first, or pass --keepset.")
    path = "keepset.json" if path is None else path
    try:
        vocabulary = load_vocabulary(source)
    except SurgeryError as error:
        kept = Keepset((), source.vocab_size) if keep_all else read_keepset(path, source.vocab_size)
        if kept.fingerprint:
            raise
        return kept, None, [f"The keepset was not checked against the tokenizer. {error}"]
    if keep_all:
        return Keepset((), source.vocab_size, vocabulary.fingerprint), vocabulary, []
    kept = read_keepset(path, source.vocab_size, vocabulary)
    warnings = [] if kept.fingerprint else [f"{path} names no tokenizer, so only its size could be checked."]
    for reason, tokens in required_tokens(source, vocabulary).items():
        if lost := sorted(tokens - set(kept.keep_ids)):
            shown = ", ".join(f"{token} {vocabulary.text(token)!r}" for token in lost[:3])
            warnings.append(f"{path} drops {len(lost)} {reason} tokens ({shown}), which build-keepset always keeps.")
    return kept, vocabulary, warnings


def _source_head(source: Source, source_keepset: PathLike | None) -> tuple[StoredHead, Sequence[int]]:
    """The head to take rows from, and the token of each of its rows."""
    head, marker = open_head(source), source.marker
    held: Sequence[int] = marker.keep_ids if marker else range(source.vocab_size)
    if marker and marker.rescue:
        head, held = original_head(source, head), range(source.vocab_size)
    elif not marker and len(head) < source.vocab_size:
        beside = (source.folder / name for name in ("pck04_keepset.json", "keepset.json") if name in source.files)
        if path := source_keepset or next(beside, None):
            held = read_keepset(path, source.vocab_size, row_order=True).keep_ids
    if len(head) != len(held):
        raise SurgeryError(
            f"The head of {source.name} has {len(head)} rows, where {len(held)} were expected. If PCK-04 pruned it, "
            "name the keepset that it was pruned with: --source-keepset FILE."
        )
    return head, held


def _rescue_spec(source: Source, head: StoredHead, kept: int, candidates: int) -> RescueSpec:
    if head.method != "dense" or len(head) != source.vocab_size:
        raise SurgeryError(f"--rescue needs every original row, and the head of {source.name} is quantized or pruned.")
    if kept == source.vocab_size:
        raise SurgeryError("The keepset drops no token, so --rescue has nothing to do.")
    if embedding := head.layout.embedding:
        shard = source.tensors[embedding].path.relative_to(source.folder).as_posix()
        return RescueSpec(candidates, RESCUE_FILE, shard, embedding)
    return RescueSpec(candidates, RESCUE_FILE, RESCUE_FILE, "original.weight")


def _rescue_tensors(head: StoredHead, marker: Marker) -> writer.Tensors:
    tensors = build_screen(head, sorted(set(range(marker.full_vocab)) - marker.keep_set))
    for suffix, tensor in head.layout.tensors.items():
        if suffix == "bias" or not head.layout.tied:
            tensors[f"original.{suffix}"] = tensor
    return tensors


def _model_dtype(source: Source, head: StoredHead) -> torch.dtype:
    if head.method == "dense":
        return DTYPES[head.weight.dtype]
    return RUN_DTYPES.get(str(source.setting("dtype", "torch_dtype")).removeprefix("torch."), torch.bfloat16)


def _warnings(
    source: Source, head: StoredHead, marker: Marker, scheme: Scheme | None, corpus: Corpus | None
) -> list[str]:
    warnings = []
    if str(source.config.get("model_type")).removesuffix("_text") in _SGLANG_SKIPS_HEAD:
        warnings.append(
            f"SGLang's {source.config['model_type']} class skips the stored head: stock SGLang would ignore it, and "
            "with logitsurgery it refuses this checkpoint. Serve it with vLLM or transformers."
        )
    if left := writer.files_left_behind(source):
        warnings.append(f"Left out {len(left)} files of other copies of the model, such as {', '.join(left[:3])}.")
    if scheme and scheme.bits == 4 and corpus is None:
        warnings.append(f"Uncalibrated {scheme.name} changes many top tokens. Add --calibration, or use --rescue.")
    if scheme and head.label:
        warnings.append(f"The head was already {head.label}, so the errors add up. A dense source does better.")
    if marker.quantization and marker.kept % 128:
        warnings.append(f"K = {marker.kept} is no multiple of 128, which the fastest quantized GPU kernels need.")
    return warnings


def _plan(
    source: Source, head: StoredHead, marker: Marker, scheme: Scheme | None, output: Path, warnings: list[str]
) -> PruneResult:
    layout = head.layout
    before = sum(tensor.nbytes for tensor in layout.tensors.values())
    after = round(marker.kept * (scheme.row_bytes(layout.hidden_size) if scheme else before / len(head)))
    rescue = 0
    if marker.rescue:
        screen = (marker.full_vocab - marker.kept) * screen_row_bytes(layout.hidden_size)
        rescue = screen + (0 if layout.tied else before)
    removed = sum(tensor.nbytes for name, tensor in source.tensors.items() if layout.owns(name))
    return PruneResult(
        output=str(output),
        dry_run=True,
        source=source.name,
        kind=marker.kind,
        head=layout.head,
        kept=marker.kept,
        full_vocab=marker.full_vocab,
        quantization=marker.quantization,
        calibration_tokens=0,
        untied=layout.tied,
        head_bytes_before=before,
        head_bytes_after=after,
        rescue_bytes=rescue,
        added_bytes=after + rescue - removed,
        rewritten=writer.rewritten_shards(source, layout),
        copied=writer.copied_files(source, layout),
        warnings=warnings,
    )
