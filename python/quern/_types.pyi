from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt
import torch

# A result is of the kind of the first array among the arguments.
Array = TypeVar("Array", npt.NDArray[Any], torch.Tensor)
AnyArray: TypeAlias = npt.NDArray[Any] | torch.Tensor
Floats: TypeAlias = npt.NDArray[np.float32]
DType: TypeAlias = npt.DTypeLike | torch.dtype
Device: TypeAlias = str | torch.device
# What json.dumps takes.
Object: TypeAlias = dict[str, Any]
Objects: TypeAlias = Sequence[Object]
