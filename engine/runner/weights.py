"""Reading one worker's share of a checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open

from kvevents.engine.checkpoint import ModelError

Linear = Callable[[torch.Tensor], torch.Tensor]


class Weights:
    """Tensors are mapped, so a worker reads only the parts that it keeps."""

    def __init__(
        self, files: list[Path], dtype: torch.dtype, device: torch.device, part: int, num_parts: int
    ) -> None:
        self.dtype, self.device = dtype, device
        self._part, self._num_parts = part, num_parts
        self._file_of: dict[str, Any] = {}
        for path in files:
            try:
                file: Any = safe_open(path, "pt")  # type: ignore[no-untyped-call, unused-ignore]
            except (SafetensorError, OSError) as error:
                raise ModelError(f"cannot read {path}: {error}") from error
            self._file_of |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def whole(self, name: str, *shape: int) -> torch.Tensor:
        return self._read(name, *shape).to(self.device, self.dtype)

    def split_by_output(self, num_inputs: int, outputs: dict[str, int]) -> Linear:
        """Projections of one input as a single product, which gives this worker's part of each."""
        weights = [self._share(f"{n}.weight", 0, size, num_inputs) for n, size in outputs.items()]
        biases = [
            self._share(f"{n}.bias", 0, size) for n, size in outputs.items() if f"{n}.bias" in self
        ]
        return linear(torch.cat(weights), torch.cat(biases) if biases else None)

    def split_by_input(self, name: str, num_inputs: int, num_outputs: int) -> Linear:
        """A projection whose results the workers add up, so only the first adds the bias."""
        has_bias = f"{name}.bias" in self and self._part == 0
        bias = self.whole(f"{name}.bias", num_outputs) if has_bias else None
        return linear(self._share(f"{name}.weight", 1, num_outputs, num_inputs).contiguous(), bias)

    def _share(self, name: str, dim: int, *shape: int) -> torch.Tensor:
        parts = self._read(name, *shape).tensor_split(self._num_parts, dim)
        return parts[self._part].to(self.device, self.dtype)

    def _read(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self:
            raise ModelError(f"the model's weights lack {name}")
        tensor: torch.Tensor = self._file_of[name].get_tensor(name)
        if tensor.shape != shape:
            raise ModelError(f"{name} has shape {tuple(tensor.shape)}; config.json says {shape}")
        return tensor


def linear(weight: torch.Tensor, bias: torch.Tensor | None = None) -> Linear:
    """On a CPU, weights packed once for oneDNN make a decode step twice as fast."""
    if not _can_pack(weight):
        return lambda x: F.linear(x, weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "")


def _can_pack(weight: torch.Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32
