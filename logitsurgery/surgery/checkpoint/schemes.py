"""The schemes that `--quantize` offers, and the calls into compressed-tensors that pack and unpack a head."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from logitsurgery.errors import SurgeryError

GROUP_SIZES = (128, 64, 32)  # The sizes that the engines' kernels take.


@dataclass(frozen=True)
class Scheme:
    name: str
    format: str
    bits: int
    type: str
    strategy: str
    group_size: int | None = None
    symmetric: bool = True
    activations: bool = False  # Whether each hidden state is quantized at run time, with no calibration.

    def config_group(self, target: str) -> dict[str, Any]:
        """The `config_groups` entry, with only the keys that every supported compressed-tensors release knows."""
        common = {"num_bits": self.bits, "type": self.type}
        weights = {**common, "symmetric": self.symmetric, "strategy": self.strategy, "dynamic": False}
        if self.group_size:
            weights["group_size"] = self.group_size
        if self.name == "nvfp4":
            weights["scale_dtype"] = "torch.float8_e4m3fn"
        activations = {**common, "symmetric": True, "strategy": "token", "dynamic": True} if self.activations else None
        return {"targets": [target], "format": self.format, "weights": weights, "input_activations": activations}

    def to_library(self) -> Any:
        from compressed_tensors.quantization import QuantizationScheme

        return QuantizationScheme.model_validate(self.config_group("lm_head"))

    def row_bytes(self, hidden_size: int) -> float:
        groups = hidden_size / (self.group_size or hidden_size)
        scale_bytes = 1 if self.name == "nvfp4" else 2
        zero_point_bytes = 0 if self.symmetric else 0.5
        return hidden_size * self.bits / 8 + groups * (scale_bytes + zero_point_bytes)


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("w8a8", "int-quantized", 8, "int", "channel", activations=True),
        Scheme("w8a16", "pack-quantized", 8, "int", "channel"),
        Scheme("w4a16", "pack-quantized", 4, "int", "group"),
        Scheme("fp8", "float-quantized", 8, "float", "channel", activations=True),
        Scheme("nvfp4", "nvfp4-pack-quantized", 4, "float", "tensor_group", group_size=16),
    )
}


def choose_scheme(name: str, hidden_size: int, group_size: int | None = None, symmetric: bool = True) -> Scheme:
    scheme = SCHEMES.get(name)
    if scheme is None:
        raise SurgeryError(f"--quantize {name} is unknown. Use one of {', '.join(SCHEMES)}.")
    if (group_size is not None and scheme.format != "pack-quantized") or (not symmetric and scheme.name != "w4a16"):
        raise SurgeryError(f"{name} takes no such option: --group-size is for w4a16 and w8a16, --asymmetric for w4a16.")
    fitting = [size for size in GROUP_SIZES if hidden_size % size == 0]
    if group_size is not None and group_size not in fitting:
        raise SurgeryError(
            f"--group-size {group_size} does not suit a hidden size of {hidden_size}. These do: {fitting}."
        )
    if (scheme.strategy == "group" and not fitting) or hidden_size % (scheme.group_size or 1):
        raise SurgeryError(f"No group size of {name} divides the hidden size {hidden_size}. Use w8a8, w8a16 or fp8.")
    if group_size or scheme.strategy == "group":
        return replace(scheme, strategy="group", group_size=group_size or fitting[0], symmetric=symmetric)
    return scheme


def compress(state: dict[str, Tensor], scheme: Any) -> dict[str, Tensor]:
    return dict(_compressor(scheme).compress(state, scheme))


def decompress(state: dict[str, Tensor], scheme: Any) -> Tensor:
    """Dequantize a layer's stored tensors into a float32 weight."""
    if state["weight_scale"].is_floating_point() and state["weight_scale"].element_size() > 1:
        state = {**state, "weight_scale": state["weight_scale"].float()}
    return _compressor(scheme).decompress(state, scheme)["weight"].float()


def _compressor(scheme: Any) -> Any:
    from compressed_tensors.compressors import BaseCompressor

    return BaseCompressor.get_value_from_registry(scheme.format)
