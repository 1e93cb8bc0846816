"""PyTorch modules over block-quantized weights."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import torch

from quern._quern import Blocks, Error, Weights, dequantize, matmul

__all__ = ["Linear"]

# The backward pass holds no more dequantized weights than this.
_WEIGHTS_AT_A_TIME = 1 << 24


def _fixed_bytes(data: npt.NDArray[Any] | torch.Tensor) -> npt.NDArray[np.uint8]:
    """Rows of bytes on the host. Read-only ones, such as a file's, are shared, and the rest are copied."""
    if isinstance(data, torch.Tensor):
        rows = data.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).view(torch.uint8).numpy()
    elif data.flags.writeable or not data.flags.c_contiguous:
        rows = data.copy()
    else:
        rows = data
    rows = rows.view(np.uint8)
    rows.flags.writeable = False
    return rows


class _Matrix:
    """Blocks on the host, and their tiles on one device. It never changes, so copies of a module share it."""

    def __init__(self, data: npt.NDArray[Any] | torch.Tensor, format: str, device: torch.device) -> None:
        self.blocks = Blocks(_fixed_bytes(data), format)
        self.device = device
        self.weights = Weights(self.blocks, device.type if device.type == "cpu" else device)

    def on(self, device: torch.device) -> "_Matrix":
        return self if device == self.device else _Matrix(self.blocks.data, self.blocks.format, device)

    def dequantized(self, rows: slice, dtype: torch.dtype) -> torch.Tensor:
        blocks = Blocks(torch.tensor(self.blocks.data[rows], device=self.device), self.blocks.format)
        weights: torch.Tensor = dequantize(blocks, dtype=dtype)
        return weights

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        # The module moves it on, to wherever torch.load() puts tensors.
        return _Matrix, (self.blocks.data, self.blocks.format, torch.device("cpu"))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: _Matrix, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:  # noqa: ANN401
        ctx.matrix = matrix
        return matmul(matrix.weights, x, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # noqa: ANN401
        gradient = gradients[0].float()
        of_x = None
        if ctx.needs_input_grad[1]:
            rows, columns = ctx.matrix.blocks.shape
            of_x = gradient.new_zeros(len(gradient), columns)
            step = max(_WEIGHTS_AT_A_TIME // max(columns, 1), 1)
            for part in (slice(start, start + step) for start in range(0, rows, step)):
                of_x = of_x.addmm(gradient[:, part], ctx.matrix.dequantized(part, torch.float32))
        return None, of_x, gradient.sum(0) if ctx.needs_input_grad[2] else None


class Linear(torch.nn.Module):
    """Stands in for torch.nn.Linear, over frozen blocks. Gradients reach the input and the bias.

    It has no `weight`. Its state_dict has a copy of the blocks, under a key such as "weight_q4_k".
    """

    bias: torch.nn.Parameter | None
    _place: torch.Tensor

    def __init__(
        self, weight: Blocks, bias: Blocks | torch.Tensor | None = None, *, device: str | torch.device = "cpu"
    ) -> None:
        super().__init__()
        if len(weight.shape) != 2:
            raise Error(f"Linear: weight has the shape {list(weight.shape)}, but its rank must be 2")
        self.out_features, self.in_features = weight.shape
        # An empty tensor, which shows where PyTorch has moved the module.
        self.register_buffer("_place", torch.empty(0, device=device), persistent=False)
        self._matrix = _Matrix(weight.data, weight.format, self._place.device)
        self.register_parameter("bias", None)
        if bias is not None:
            values = torch.as_tensor(dequantize(bias)) if isinstance(bias, Blocks) else bias.detach()
            if values.shape != (self.out_features,):
                raise Error(f"Linear: bias has the shape {list(values.shape)}, but must be [{self.out_features}]")
            self.bias = torch.nn.Parameter(values.to(device, copy=True), requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        bias, shape = self.bias, x.shape
        wants_gradient = (x.requires_grad or (bias is not None and bias.requires_grad)) and torch.is_grad_enabled()
        if not shape or (not wants_gradient and shape[:-2] in ((), (1,))):  # two views would double a small call's cost
            return matmul(self._matrix.weights, x, bias)
        tokens = x.reshape(shape[:-1].numel(), shape[-1])
        if wants_gradient:
            result: torch.Tensor = _Product.apply(self._matrix, tokens, bias)
        else:
            result = matmul(self._matrix.weights, tokens, bias)
        return result.view(*shape[:-1], self.out_features)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """A copy of the weights, [out_features, in_features]."""
        return self._matrix.dequantized(slice(None), dtype)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, format={self._matrix.blocks.format}, bias={self.bias is not None}"

    def __setattr__(self, name: str, value: Any) -> None:  # noqa: ANN401
        if name == "weight":  # as when embeddings are tied
            raise Error("Linear: the weights are frozen blocks, and can't be replaced by a tensor")
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._matrix = self._matrix.on(self._place.device)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        # First, so that a refused device leaves the module as it was.
        self._matrix = self._matrix.on(fn(self._place).device)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    # With the format in the key, blocks can't be loaded as another format's, or as the floats of a torch.nn.Linear.
    def _key(self, prefix: str) -> str:
        return f"{prefix}weight_{self._matrix.blocks.format.lower()}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[self._key(prefix)] = torch.tensor(self._matrix.blocks.data)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key = self._key(prefix)
        blocks = self._matrix.blocks
        if key not in state_dict:
            missing_keys.append(key)
        elif (data := state_dict[key]).dtype != torch.uint8 or data.shape != blocks.data.shape:
            error_msgs.append(f"{key} is {data.dtype} {list(data.shape)}, but must be uint8 {list(blocks.data.shape)}")
        else:
            self._matrix = _Matrix(data, blocks.format, self._matrix.device)
        others = {name: value for name, value in state_dict.items() if name != key}
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
