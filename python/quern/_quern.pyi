# Written by `make stub`.
import os
from collections.abc import Sequence
from typing import Any

from quern._types import AnyArray, Array, Device, DType, Floats, Object, Objects

class Error(RuntimeError):
    """
    Bad input, a bad file or a failing device. The message names the cause.
    """

def set_threads(threads: int) -> None:
    """Sets the threads of operations on the CPU; 0 picks."""

class Format:
    """A way to store weights, in blocks of a fixed size."""

    @property
    def name(self) -> str: ...
    @property
    def block_weights(self) -> int: ...
    @property
    def block_bytes(self) -> int: ...
    @property
    def is_in_gguf(self) -> bool: ...

def formats() -> dict[str, Format]:
    """Every format, by name."""

class Blocks:
    """Weights as a file stores them, in an array that is not copied."""

    def __init__(self, data: AnyArray, format: str | None = None) -> None:
        """
        Takes uint8 [..., bytes of a row] with the name of a format, or floats without one.
        """

    @property
    def data(self) -> Any: ...
    @property
    def format(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]:
        """In weights."""

    def __repr__(self) -> str: ...

class GgufFile:
    @property
    def metadata(self) -> dict[str, Any]: ...
    @property
    def tensors(self) -> dict[str, Blocks]:
        """
        Read-only views of the mapped file, which lasts as long as any of them.
        """

def read_gguf(path: str | os.PathLike) -> GgufFile:
    """Maps and checks a GGUF file of any architecture."""

def dequantize(
    blocks: Blocks, *, dtype: DType | None = None, out: AnyArray | None = None, device: Device | None = None
) -> Any:
    """
    The weights, in float32 by default, in an array like that of the blocks.
    """

def get_rows(
    table: Blocks, ids: Array, *, dtype: DType | None = None, out: Array | None = None, device: Device | None = None
) -> Array:
    """table[ids], in float32 by default."""

class Yarn:
    """YaRN's blend of scaled and unscaled frequencies, for rope()."""

    def __init__(
        self,
        original_context: int,
        *,
        beta_fast: float = 32.0,
        beta_slow: float = 1.0,
        magnitude: float | None = None,
        whole_pairs: bool = True,
    ) -> None: ...

def rope(
    x: Array,
    positions: AnyArray,
    *,
    layout: str = "adjacent",
    rotated: int | None = None,
    base: float = 10000.0,
    scaling: float = 1.0,
    yarn: Yarn | None = None,
    frequency_factors: AnyArray | None = None,
    out: Array | None = None,
    device: Device | None = None,
) -> Array:
    """
    Rotates x [..., tokens, heads, head_size], in pairs that are 'adjacent' or 'half_split'.
    """

def causal_mask(scores: Array, *, past: int = 0, out: Array | None = None, device: Device | None = None) -> Array:
    """
    Hides the keys after each query in [..., queries, keys]. Query q is at past + q.
    """

def alibi(
    scores: Array, max_bias: float, *, past: int = 0, out: Array | None = None, device: Device | None = None
) -> Array:
    """Adds -slope * distance to [..., heads, queries, keys]."""

def softmax(
    scores: Array,
    *,
    scale: float = 1.0,
    mask: AnyArray | None = None,
    alibi_max_bias: float = 0.0,
    past: int = 0,
    out: Array | None = None,
    device: Device | None = None,
) -> Array:
    """
    Over each row of scale * scores + mask + ALiBi. A row of -infinity gives zeros.
    """

def rms_norm(
    x: Array,
    gain: AnyArray | None = None,
    bias: AnyArray | None = None,
    *,
    epsilon: float = 1e-05,
    out: Array | None = None,
    device: Device | None = None,
) -> Array:
    """x / sqrt(mean(x * x) + epsilon) * gain + bias, over each row."""

def layer_norm(
    x: Array,
    gain: AnyArray | None = None,
    bias: AnyArray | None = None,
    *,
    epsilon: float = 1e-05,
    out: Array | None = None,
    device: Device | None = None,
) -> Array:
    """rms_norm() of each row less its mean."""

def add(a: Array, b: AnyArray, *, out: Array | None = None, device: Device | None = None) -> Array:
    """a + b, broadcast."""

def mul(a: Array, b: AnyArray, *, out: Array | None = None, device: Device | None = None) -> Array:
    """a * b, broadcast."""

def div(a: Array, b: AnyArray, *, out: Array | None = None, device: Device | None = None) -> Array:
    """a / b, broadcast."""

def scale(x: Array, factor: float, *, out: Array | None = None, device: Device | None = None) -> Array:
    """x * factor"""

def silu(x: Array, *, out: Array | None = None, device: Device | None = None) -> Array:
    """x * sigmoid(x)"""

def gelu(x: Array, *, out: Array | None = None, device: Device | None = None) -> Array:
    """GELU in its tanh form."""

def gated_silu(gate: Array, up: AnyArray, *, out: Array | None = None, device: Device | None = None) -> Array:
    """silu(gate) * up"""

def gated_gelu(gate: Array, up: AnyArray, *, out: Array | None = None, device: Device | None = None) -> Array:
    """gelu(gate) * up"""

def copy(x: Array, *, dtype: DType | None = None, out: Array | None = None, device: Device | None = None) -> Array:
    """A dense copy, or one into `out`. It converts between float types."""

def repeat(x: Array, shape: Sequence[int], *, out: Array | None = None, device: Device | None = None) -> Array:
    """Tiles x to a shape whose dimensions are multiples of its own."""

def concat(
    parts: Sequence[Array], dimension: int = 0, *, out: Array | None = None, device: Device | None = None
) -> Array:
    """Joins the parts along a dimension."""

def top_k(
    x: Array, k: int, *, out: tuple[Array, Array] | None = None, device: Device | None = None
) -> tuple[Array, Array]:
    """
    Each row's k highest values and their indexes. Ties go to the lowest index.
    """

def argmax(x: Array, *, out: Array | None = None, device: Device | None = None) -> Array:
    """The index of each row's highest value. Ties go to the lowest index."""

class Weights:
    """Matrices [..., rows, columns], packed once for a device's kernels."""

    def __init__(self, blocks: Blocks, device: Device | None = None) -> None:
        """
        The device is that of the blocks by default. The blocks aren't needed afterwards.
        """

    @property
    def format(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def device(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    def __repr__(self) -> str: ...

def matmul(
    weights: Weights,
    x: Array,
    bias: AnyArray | None = None,
    *,
    accumulate: bool = False,
    dtype: DType | None = None,
    out: Array | None = None,
) -> Array:
    """
    x @ weights.T + bias. Each batch dimension of x is a multiple of the weights'.
    """

def expert_matmul(
    experts: Weights,
    x: Array,
    ids: AnyArray,
    bias: AnyArray | None = None,
    *,
    accumulate: bool = False,
    dtype: DType | None = None,
    out: Array | None = None,
) -> Array:
    """
    Multiplies x [tokens, columns] or [tokens, slots, columns] by experts[ids[token, slot]].
    """

PAGE_TOKENS: int = 64

class KvCache:
    """A pool of pages, each for PAGE_TOKENS positions of one sequence."""

    def __init__(
        self, pages: int, kv_heads: int, head_size: int, *, format: str = "F16", device: Device | None = None
    ) -> None:
        """The format is F16 or Q8_0. On a GPU, the memory is PyTorch's."""

    @property
    def pages(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def nbytes(self) -> int: ...

def store_kv(keys: AnyArray, values: AnyArray, cache: KvCache, pages: AnyArray, starts: AnyArray) -> None:
    """
    Writes [sequences, tokens, kv_heads, head_size] from `starts` on. pages[s] lists sequence s's pages.
    """

def attention(
    queries: Array,
    cache: KvCache,
    pages: AnyArray,
    starts: AnyArray,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int = 0,
    soft_cap: float = 0.0,
    alibi_max_bias: float = 0.0,
    mask: AnyArray | None = None,
    sinks: AnyArray | None = None,
    lengths: AnyArray | None = None,
    out: Array | None = None,
) -> Array:
    """
    Attention of queries [sequences, tokens, heads, head_size], whose positions run from `starts` on.
    """

class ChatPrompt:
    """A chat as the model reads it."""

    @property
    def text(self) -> str:
        """
        To look at: tokenizing it again would let messages spell control tokens.
        """

    @property
    def tokens(self) -> list[int]: ...

class ChatTemplate:
    """A Jinja template that turns messages into a prompt."""

    def __init__(self, model: str | os.PathLike, source: str | None = None) -> None:
        """
        Reads only the model's vocabulary, and its template unless `source` is another.
        """

    def render(
        self,
        messages: Objects,
        *,
        tools: Objects | None = None,
        variables: Object | None = None,
        thinking: bool | None = None,
        add_generation_prompt: bool = True,
    ) -> ChatPrompt:
        """Nothing in the arguments becomes a control token."""

class Generation:
    """An iterator over the pieces of a text, each of whole characters."""

    def __iter__(self) -> Generation: ...
    def __next__(self) -> str: ...
    @property
    def stop_reason(self) -> str | None:
        """
        'end' if the model ended the text, 'max_tokens' or 'context' if a limit did, and None until then.
        """

    @property
    def message(self) -> Object:
        """A chat's reply so far, to append to its messages."""

class Model:
    """A model on a device. It works on one text at a time."""

    def __init__(
        self,
        source: str | os.PathLike,
        *,
        device: Device | None = None,
        context: int = 0,
        threads: int = 0,
        cache: str = "F16",
        chat_template: str | None = None,
    ) -> None:
        """
        Opens a GGUF file, a folder of safetensors or a Hugging Face name, by default on a GPU that can run it.
        """

    @property
    def context(self) -> int: ...
    @property
    def vocabulary(self) -> int: ...
    def tokenize(self, text: str, *, add_bos: bool = True, special: bool = False) -> list[int]:
        """Markers such as <|im_end|> stay text unless `special` is set."""

    def logits(self, tokens: Sequence[int]) -> Floats:
        """A row of logits for each token of a new text."""

    def generate(
        self,
        prompt: str,
        *,
        special: bool = False,
        max_tokens: int = 1024,
        temperature: float = 0.8,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        repeat_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        penalty_window: int = 64,
        seed: int | None = None,
    ) -> Generation:
        """
        Streams what follows the prompt. Without a seed, it takes a random one.
        """

    def chat(
        self,
        messages: Objects,
        *,
        tools: Objects | None = None,
        variables: Object | None = None,
        thinking: bool | None = None,
        max_tokens: int = 4096,
        temperature: float = 0.8,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        repeat_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        penalty_window: int = 64,
        seed: int | None = None,
    ) -> Generation:
        """Streams the answer to the messages, less the model's reasoning."""

__version__: str
