"""A language model as users call it: text in, text out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from runkit.cli.console import progress_bar
from runkit.errors import UserError
from runkit.settings import parse
from skipnet.hub import read_json
from skipnet.lm.decoding import calibration
from skipnet.lm.decoding.engine import Engine
from skipnet.lm.decoding.generation import TextStream
from skipnet.lm.decoding.prompts import Prompt, PromptBatch, Text, batch_of, batches, encode_prompt
from skipnet.lm.decoding.results import Classification, Generation
from skipnet.lm.decoding.sampling import streams_of
from skipnet.lm.model.decoder import Decoder, Layer
from skipnet.lm.settings import DecodeSettings
from skipnet.settings import Precision
from skipnet.transformer.config_file import ConfigFile
from skipnet.transformer.loading import checkpoint
from skipnet.transformer.loading.tokenizer import Tokenizer
from skipnet.transformer.policies import FixedLayers, NoSkipping, Policy, layers_in
from skipnet.transformer.precision import BYTES_PER_WEIGHT, linear_in
from skipnet.transformer.sharding import model_mesh

TOKENS_PER_WAIT = 256
"""The device loop returns this often, so that Ctrl-C is heard."""


@dataclass(frozen=True)
class LanguageModel:
    """A decoder with its tokenizer and a skip policy. Get one from `load` or from a run."""

    engine: Engine
    tokenizer: Tokenizer
    end_tokens: tuple[int, ...]
    policy: Policy = NoSkipping()
    verifier: Engine | None = None

    @classmethod
    def load(
        cls,
        name: str | Path,
        precision: Precision = "float32",
        devices: Sequence[jax.Device] | None = None,
        *,
        make_linear: checkpoint.MakeLinear | None = None,
    ) -> "LanguageModel":
        """Load a pretrained model, which skips no layer.

        Args:
            name: A Hugging Face name or a local folder.
            precision: In which the weights are kept and multiplied.
            devices: By default all of this host's.
            make_linear: Builds each linear layer, in place of `precision`'s own.

        Raises:
            UserError: If the model cannot be found, is damaged, or is not supported.
        """
        folder = checkpoint.checked_folder(name)
        parameters = checkpoint.family_of(folder).architecture.parameters
        mesh = model_mesh(parameters * BYTES_PER_WEIGHT.get(precision, 0), devices)
        embeddings, blocks = checkpoint.load(
            folder, make_linear or partial(linear_in, precision), mesh
        )
        decoder = Decoder(embeddings, [Layer(block) for block in blocks])
        return cls(Engine(decoder, mesh, precision), Tokenizer(folder), end_tokens_of(folder))

    def using(self, policy: Policy) -> "LanguageModel":
        """The same weights and compiled programs, under another skip policy."""
        return replace(self, policy=policy)

    def verified_by(self, full: "LanguageModel") -> "LanguageModel":
        """Speculative decoding: this model drafts, and the text is `full`'s with no layer skipped.

        Raises:
            UserError: If `full` has another architecture, or is not in float32.
        """
        if full.engine.architecture != self.engine.architecture:
            raise UserError("the verifier has another architecture; load both from one model")
        if full.engine.precision != "float32":
            # A pass over several tokens adds in another order, and coarse rounding magnifies that.
            raise UserError("only a float32 verifier is exact; load it in float32")
        return replace(self, verifier=full.engine)

    def restricted_to(self, texts: Iterable[str]) -> "LanguageModel":
        """A model that writes only tokens which occur in `texts`, with a head as much smaller."""
        tokens = {token for text in texts for token in self.tokenizer.encode(text)}
        if not tokens:
            raise UserError("the vocabulary's text is empty; give examples of the answers")
        allowed = [*tokens, *self.end_tokens]
        verifier = self.verifier and self.verifier.restricted_to(allowed)
        return replace(self, engine=self.engine.restricted_to(allowed), verifier=verifier)

    def encode(self, text: Text | Prompt, *, raw: bool = False, instruction: str = "") -> Prompt:
        """Through the chat template, if the model has one and `raw` is false."""
        if isinstance(text, Prompt):
            return text
        window = self.engine.architecture.window
        return encode_prompt(self.tokenizer, text, window, raw=raw, instruction=instruction)

    def generate(self, prompt: Text | Prompt, *, raw: bool = False, **settings: Any) -> Generation:
        """Continue one prompt. The arguments and errors are those of `generate_many`."""
        return self.generate_many([prompt], raw=raw, **settings)[0]

    def generate_many(
        self, prompts: Sequence[Text | Prompt], *, raw: bool = False, **settings: Any
    ) -> list[Generation]:
        """Continue each prompt, greedily by default. Those of similar length share a batch.

        Args:
            prompts: Each is a string, a list of chat messages, or an encoded `Prompt`.
            raw: Omit the chat template.
            **settings: The fields of `DecodeSettings`, such as `max_new_tokens`.

        Returns:
            A result for each prompt, in the order given.

        Raises:
            UserError: If a setting is wrong, or a prompt is empty or too long.
        """
        encoded, chosen = self._checked(prompts, raw, settings)
        streams = streams_of(encoded)
        results: dict[int, Generation] = {}
        with progress_bar(desc="generating", total=len(encoded)) as bar:
            for indices, batch in batches(encoded, chosen.batch_size):
                stream = self._start(batch, chosen, [streams[i] for i in indices], TOKENS_PER_WAIT)
                results.update(zip(indices, stream.finish(), strict=False))
                bar.update(len(indices))
        return [results[index] for index in range(len(encoded))]

    def stream(self, prompt: Text | Prompt, *, raw: bool = False, **settings: Any) -> TextStream:
        """Like `generate`, but iterating over the result gives the text as it is decoded."""
        encoded, chosen = self._checked([prompt], raw, settings)
        return self._start(batch_of(encoded), chosen, streams_of(encoded), 1)

    def classify(
        self,
        prompts: Sequence[Text | Prompt],
        labels: Sequence[str],
        *,
        raw: bool = False,
        batch_size: int = DecodeSettings.batch_size,
    ) -> list[Classification]:
        """Pick the label that is likeliest to follow each prompt, whatever the other prompts.

        Args:
            prompts, raw: As for `generate_many`.
            labels: Each is scored by its first token.
            batch_size: How many prompts are read together.

        Returns:
            A result for each prompt, with every label's probability.

        Raises:
            UserError: Unless there are two or more labels that start with different tokens.
        """
        encoded, _ = self._checked(prompts, raw, {"max_new_tokens": 1, "batch_size": batch_size})
        first_tokens = self.label_tokens(labels)
        engine, policy = self._deciding
        queued = [
            (indices, engine.label_logits(batch, policy, first_tokens))
            for indices, batch in batches(encoded, batch_size)
        ]
        results = {}
        for indices, outputs in progress_bar(queued, desc="classifying"):
            for index, logits, skipped in zip(indices, *jax.device_get(outputs), strict=False):
                odds = np.exp(logits - logits.max())
                label, read = labels[odds.argmax()], len(encoded[index].rest)
                results[index] = Classification(label, skipped[None], read, odds / odds.sum())
        return [results[index] for index in range(len(encoded))]

    def label_tokens(self, labels: Sequence[str]) -> list[int]:
        tokens = [token for label in labels for token in self.tokenizer.encode(label)[:1]]
        if len(set(tokens)) < max(2, len(labels)):
            raise UserError(
                f"labels {list(labels)}: give two or more that start with different tokens"
            )
        return tokens

    def perplexity(self, text: str, context: int = 1024) -> float:
        """The perplexity of `text`, in windows of at most `context` tokens.

        Each token skips the layers that it would skip if the model had written the window.
        """
        engine, policy = self._deciding
        tokens, context = self._tokens_of(text), min(context, engine.architecture.window)
        return calibration.perplexity(engine, tokens, context, policy)

    def least_useful_layers(self, text: str, share: float) -> FixedLayers:
        """A policy that skips the `share` of layers which `text`'s first 512 tokens miss least."""
        architecture = self.engine.architecture
        used = min(calibration.CALIBRATION_TOKENS, architecture.window)
        tokens = self._tokens_of(text[: 64 * used])[:used]
        count = layers_in(share, architecture.layers)
        harm = calibration.divergence_on_text(self.engine, tokens)
        layers = calibration.least_useful_layers(harm, architecture.layers, count)
        return FixedLayers(tuple(sorted(layers)))

    def _start(
        self, batch: PromptBatch, settings: DecodeSettings, streams: list[int], per_yield: int
    ) -> TextStream:
        updates = self.engine.generate(
            batch, self.policy, settings, self.end_tokens, streams, per_yield, self.verifier
        )
        return TextStream(self.tokenizer, self.end_tokens, batch, updates)

    @property
    def _deciding(self) -> tuple[Engine, Policy]:
        """Whose predictions count: in lossless mode, the verifier's."""
        return (self.verifier, NoSkipping()) if self.verifier else (self.engine, self.policy)

    def _tokens_of(self, text: str) -> list[int]:
        if len(tokens := self.tokenizer.encode(text, framed=True)) < 2:
            raise UserError("the text has fewer than two tokens; give a few paragraphs")
        return tokens

    def _checked(
        self, prompts: Sequence[Text | Prompt], raw: bool, settings: dict[str, Any]
    ) -> tuple[list[Prompt], DecodeSettings]:
        chosen = parse(DecodeSettings, settings)
        if chosen.beams > 1 and chosen.temperature > 0:
            raise UserError("beam search does not sample; give beams or a temperature, not both")
        if self.verifier and (chosen.beams > 1 or chosen.temperature > 0):
            raise UserError("lossless mode is greedy; drop the beams and the temperature")
        if chosen.top_p < 1 and chosen.temperature == 0:
            raise UserError("top_p applies only to sampling; give a temperature too")
        if chosen.length_penalty != DecodeSettings.length_penalty and chosen.beams == 1:
            raise UserError("length_penalty applies only to beam search; give beams too")
        if isinstance(prompts, str):
            raise UserError("prompts is one string; give a list of prompts")
        encoded = []
        for index, prompt in enumerate(prompts):
            try:
                encoded.append(self.encode(prompt, raw=raw))
                encoded[-1].check_fits(chosen.max_new_tokens, self.engine.architecture.window)
            except UserError as error:
                where = f"prompt {index + 1}: " if len(prompts) > 1 else ""
                raise UserError(f"{where}{error}") from None
        return encoded, chosen


def end_tokens_of(folder: Path) -> tuple[int, ...]:
    """The ids that end a text, as the model's own files give them."""
    for path in (folder / "generation_config.json", folder / "config.json"):
        found = ConfigFile(read_json(path), path).get("eos_token_id", int | list[int], None)
        if found is not None:
            return tuple(np.ravel(found).tolist())
    return ()
