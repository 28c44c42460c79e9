"""The shape of a transformer, in terms that no family owns."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    """Radians per position, for each pair of a head's channels."""
    gain: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocabulary: int
    window: int
    """The most tokens that the model can attend to. A sliding window masks none of so few."""
    layers: int
    width: int
    embedding_width: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    activation: str
    gated: bool = False
    positions: Literal["learned", "alibi"] | Rotary
    norm: Literal["layer", "rms"] = "layer"
    norm_epsilon: float = 1e-5
    norm_affine: bool = True
    wiring: Literal["pre_norm", "post_norm", "parallel", "parallel_one_norm"] = "pre_norm"
    causal: bool = True
    embedding_norm: bool = False
    final_norm: bool = True
    qk_norm: bool = False
    """Whether each head's queries and keys are normalised."""
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    tied_head: bool

    @property
    def parameters(self) -> int:
        """How many weights the matrices hold."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_width
        blocks = self.layers * self.width * (attention + (2 + self.gated) * self.mlp_width)
        return blocks + (2 - self.tied_head) * self.vocabulary * self.embedding_width
