"""A run's pretrained model, apart from its weights: how essays become windows and vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from runkit.errors import UserError
from skipnet.essays.model.encoder import Encoder, Pooling, Route, encode
from skipnet.essays.model.lexical import LexicalFeatures
from skipnet.essays.model.windows import Packed, pack, windows_of
from skipnet.essays.settings import TrainSettings
from skipnet.transformer.architecture import Architecture
from skipnet.transformer.loading.checkpoint import family_of
from skipnet.transformer.loading.tokenizer import Tokenizer
from skipnet.transformer.policies import NoSkipping, Policy, StaticCut, running_layers


@dataclass(frozen=True)
class Backbone:
    folder: Path
    settings: TrainSettings
    mesh: Mesh
    architecture: Architecture
    tokenizer: Tokenizer
    routes: list[Route]
    """Every layer, and then the fast route if there is one."""

    @classmethod
    def open(cls, folder: Path, settings: TrainSettings, mesh: Mesh) -> "Backbone":
        architecture = family_of(folder, causal=False).architecture
        if (layers := settings.layers or architecture.layers) > architecture.layers:
            raise UserError(f"--layers is {layers}, and the model has {architecture.layers}")
        policies: list[Policy] = [NoSkipping(), StaticCut(0 if settings.layers else settings.skip)]
        routes = dict.fromkeys(running_layers(policy, layers) for policy in policies)
        return cls(folder, settings, mesh, architecture, Tokenizer(folder), list(routes))

    @property
    def pooling(self) -> Pooling:
        return "first" if self.settings.method == "paper" else "mean"

    @property
    def window(self) -> int:
        return min(self.settings.window, self.architecture.window)

    def windows(self, lexical: LexicalFeatures) -> list[list[np.ndarray]]:
        most = 1 if self.settings.method == "paper" else None
        return [windows_of(tokens, self.window)[:most] for tokens in lexical.tokens]

    def packed(self, lexical: LexicalFeatures) -> Packed:
        return pack(self.windows(lexical), self.window)

    def vectors(
        self, encoder: Encoder, lexical: LexicalFeatures, routes: Sequence[Route]
    ) -> Float[np.ndarray, "routes essays width"]:
        return encode(encoder, self.packed(lexical), routes, self.pooling, self.mesh)
