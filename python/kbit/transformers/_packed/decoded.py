"""A packed module that the model can use only as a dense tensor, such as an embedding."""

import torch
from torch import Tensor

import kbit
from kbit.torch._packed_layers import PackedWeight
from kbit.transformers._packed.layouts import Layout, Stored


class Decoded:
    """Like a tensor that safetensors has yet to read, so that few are in f32 at any time."""

    def __init__(self, layout: Layout, stored: Stored, is_transposed: bool) -> None:
        self.layout, self.is_transposed = layout, is_transposed
        # Saving needs them, and may replace the file that they lie in.
        self.stored = Stored(stored.name, {end: t.clone() for end, t in stored.tensors.items()})
        shape = layout.read(self.stored).shape
        self._shape = shape[::-1] if is_transposed else shape

    def get_shape(self) -> tuple[int, ...]:
        return self._shape

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, index: object) -> Tensor:
        dense = PackedWeight(self.layout.read(self.stored)).dequantize()
        return (dense.T.contiguous() if self.is_transposed else dense)[index]  # type: ignore[index]

    def tensors_for(self, dense: Tensor) -> dict[str, Tensor]:
        """What to save for the model's weight."""
        exact, dense = self[...], dense.cpu()
        types = torch.float32, torch.bfloat16, torch.float16
        if not any(exact.to(loaded_as).to(dense.dtype).equal(dense) for loaded_as in types):
            raise kbit.UnsupportedError(
                f"{self.stored.name} has changed since it was loaded; call model.dequantize() first"
            )
        return {self.stored.name + end: tensor for end, tensor in self.stored.tensors.items()}
