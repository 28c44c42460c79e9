"""A language model as users call it: text in, text out."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from runkit.cli.console import progress_bar
from runkit.errors import UserError
from runkit.settings import parse
from runkit.storage.rundir import RunDirectory
from skipnet.hub import read_json
from skipnet.lm.decoding import beams, calibration
from skipnet.lm.decoding.engine import Engine
from skipnet.lm.decoding.prompts import Prompt, Text, batches, bucket, by_length, encode_prompt
from skipnet.lm.decoding.request import FeatureSink, Request, TextStream
from skipnet.lm.decoding.results import Classification, Generation
from skipnet.lm.decoding.sampling import streams_of
from skipnet.lm.decoding.scheduler import WINDOW, Drafting, Scheduler
from skipnet.lm.footprint import decoder_shapes
from skipnet.lm.model.decoder import Decoder, Layer
from skipnet.lm.model_cache import DRAFT_SYSTEM, latest_draft_run, mapped, model_files
from skipnet.lm.settings import MAX_DRAFT_TOKENS, DecodeSettings
from skipnet.settings import Precision
from skipnet.transformer.config_file import ConfigFile
from skipnet.transformer.loading import checkpoint
from skipnet.transformer.loading.tokenizer import Tokenizer
from skipnet.transformer.policies import FixedLayers, NoSkipping, Policy, layers_in
from skipnet.transformer.precision import BYTES_PER_WEIGHT, linear_in
from skipnet.transformer.sharding import model_mesh


@dataclass(frozen=True)
class LanguageModel:
    """A decoder with its tokenizer and a skip policy. Get one from `load` or from a run."""

    engine: Engine
    tokenizer: Tokenizer
    end_tokens: tuple[int, ...]
    policy: Policy = NoSkipping()
    drafts: Drafting = Drafting()

    @classmethod
    def load(
        cls,
        name: str | Path,
        precision: Precision = "float32",
        devices: Sequence[jax.Device] | None = None,
        *,
        make_linear: checkpoint.MakeLinear | None = None,
        tuned_files: Sequence[Path] = (),
    ) -> "LanguageModel":
        """Load a pretrained model, with its draft head if the cache has one. It skips no layer.

        Args:
            name: A Hugging Face name or a local folder.
            precision: In which the weights are kept and multiplied.
            devices: By default all of this host's.
            make_linear: Builds each linear layer, in place of `precision`'s own.
            tuned_files: All that `make_linear` depends on. With them, its result can be cached.

        Raises:
            UserError: If the model cannot be found, is damaged, or is not supported.
        """
        folder = checkpoint.checked_folder(name)
        parameters = checkpoint.family_of(folder).architecture.parameters
        mesh = model_mesh(parameters * BYTES_PER_WEIGHT.get(precision, 0), devices)

        def convert() -> Decoder:
            made = make_linear or partial(linear_in, precision)
            embeddings, blocks = checkpoint.load(folder, made, mesh)
            return Decoder(embeddings, [Layer(block) for block in blocks])

        # Only a CPU is slow to quantise, and only it can use a mapped file in place.
        on_one_cpu = mesh.size == 1 and mesh.devices.flat[0].platform == "cpu"
        if precision == "int8" and on_one_cpu and (tuned_files or not make_linear):
            shapes = decoder_shapes(folder, partial(linear_in, precision))
            sources = [*model_files(folder), *tuned_files]
            decoder = mapped(sources, shapes, convert, jax.NamedSharding(mesh, jax.P()))
        else:
            decoder = convert()
        model = cls(Engine(decoder, mesh, precision), Tokenizer(folder), end_tokens_of(folder))
        cached = None if make_linear else latest_draft_run(folder)
        return model.with_draft_head(cached) if cached else model

    def using(self, policy: Policy) -> "LanguageModel":
        """The same weights and compiled programs, under another skip policy."""
        return replace(self, policy=policy)

    def drafting(self, tokens: int | None) -> "LanguageModel":
        """The same model and text, with this many tokens drafted in each pass.

        0 is none. None is the default: as many as are nearly free at the batch's size.
        """
        if tokens is not None and not 0 <= tokens <= MAX_DRAFT_TOKENS:
            raise UserError(f"cannot draft {tokens} tokens; give 0 to {MAX_DRAFT_TOKENS}")
        return replace(self, drafts=self.drafts._replace(tokens=tokens))

    def with_draft_head(self, run: str | Path | RunDirectory) -> "LanguageModel":
        """The same model and text, with drafts from the head that `train_draft_head` wrote.

        Raises:
            UserError: If `run` holds no finished draft head, or one of another model's shape.
        """
        run = run if isinstance(run, RunDirectory) else RunDirectory.open(run, DRAFT_SYSTEM)
        arrays, a = run.best_arrays(), self.engine.architecture
        if not run.summary():
            raise UserError(f"{run.path}: is unfinished; run its command again")
        if arrays["mean"].shape != (a.embedding_width,) or arrays["choices"].max() >= a.vocabulary:
            raise UserError(f"{run.path}: is another model's draft head; train one for this model")
        return replace(self, drafts=self.drafts._replace(head=self.engine.draft_head(arrays)))

    def verified_by(self, full: "LanguageModel") -> "LanguageModel":
        """`full` with no layer skipped, which checks this model's drafts. The text is its own.

        Raises:
            UserError: If `full` has another architecture.
        """
        if full.engine.architecture != self.engine.architecture:
            raise UserError("the verifier has another architecture; load both from one model")
        return replace(
            full, policy=NoSkipping(), drafts=self.drafts if self.drafts.head else full.drafts
        )

    def restricted_to(self, texts: Iterable[str]) -> "LanguageModel":
        """A model that writes only tokens which occur in `texts`, with a head as much smaller."""
        tokens = {token for text in texts for token in self.tokenizer.encode(text)}
        if not tokens:
            raise UserError("the vocabulary's text is empty; give examples of the answers")
        return replace(self, engine=self.engine.restricted_to([*tokens, *self.end_tokens]))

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
        """Continue each prompt, greedily by default. One that ends gives its row to the next.

        Args:
            prompts: Each is a string, a list of chat messages, or an encoded `Prompt`.
            raw: Omit the chat template.
            **settings: The fields of `DecodeSettings`, such as `max_new_tokens`.

        Returns:
            A result for each prompt, in the order given.

        Raises:
            UserError: If a setting is wrong, or a prompt is empty or too long.
        """
        encoded, chosen = self.checked(prompts, raw, settings)
        requests, advance = self._started(encoded, chosen, WINDOW)
        with progress_bar(desc="generating", total=len(encoded)) as bar:
            while advanced := advance():
                bar.update(sum(request.result is not None for request in advanced))
        return [request.result for request in requests if request.result]

    def stream(self, prompt: Text | Prompt, *, raw: bool = False, **settings: Any) -> TextStream:
        """Like `generate`, but iterating over the result gives the text as it is decoded."""
        [request], advance = self._started(*self.checked([prompt], raw, settings), passes=1)
        return TextStream(request, advance)

    def scheduler(self, rows: int, feature_sink: FeatureSink | None = None) -> Scheduler:
        """For requests that arrive over time, each with settings of its own.

        Args:
            rows: How many decode together.
            feature_sink: Is given a request and the output head's inputs for its new tokens.
        """
        parts = self.engine, self.tokenizer, self.end_tokens, self.policy, self.drafts
        return Scheduler(*parts, rows, feature_sink)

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
        encoded, _ = self.checked(prompts, raw, {"max_new_tokens": 1, "batch_size": batch_size})
        first_tokens = self.label_tokens(labels)
        queued = [
            (indices, self.engine.label_logits(batch, self.policy, first_tokens))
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
        tokens, context = self._tokens_of(text), min(context, self.engine.architecture.window)
        return calibration.perplexity(self.engine, tokens, context, self.policy)

    def least_useful_layers(self, text: str, share: float) -> FixedLayers:
        """A policy that skips the `share` of layers which `text`'s first 512 tokens miss least."""
        architecture = self.engine.architecture
        used = min(calibration.CALIBRATION_TOKENS, architecture.window)
        tokens = self._tokens_of(text[: 64 * used])[:used]
        count = layers_in(share, architecture.layers)
        harm = calibration.divergence_on_text(self.engine, tokens)
        layers = calibration.least_useful_layers(harm, architecture.layers, count)
        return FixedLayers(tuple(sorted(layers)))

    def _started(
        self, prompts: Sequence[Prompt], settings: DecodeSettings, passes: int
    ) -> tuple[list[Request], Callable[[], list[Request]]]:
        """A request for each prompt, and a function that advances some until all have ended."""
        if settings.beams > 1:
            requests = [Request(p, settings, 0, self.tokenizer, self.end_tokens) for p in prompts]
            pending = batches(prompts, settings.batch_size)

            def search_next() -> list[Request]:
                for indices, batch in pending:
                    beams.search(self.engine, self.policy, batch, [requests[i] for i in indices])
                    return [requests[i] for i in indices]
                return []

            return requests, search_next
        scheduler = self.scheduler(min(settings.batch_size, bucket(max(1, len(prompts)), 1)))
        # With the longest first, the cache need not grow, and the last rows end together.
        order = reversed(by_length(prompts))
        streams = streams_of(prompts)
        queued = {i: scheduler.submit(prompts[i], settings, streams[i]) for i in order}
        return [queued[i] for i in range(len(prompts))], partial(scheduler.step, passes)

    def _tokens_of(self, text: str) -> list[int]:
        if len(tokens := self.tokenizer.encode(text, framed=True)) < 2:
            raise UserError("the text has fewer than two tokens; give a few paragraphs")
        return tokens

    def checked(
        self, prompts: Sequence[Text | Prompt], raw: bool, settings: dict[str, Any]
    ) -> tuple[list[Prompt], DecodeSettings]:
        """The encoded prompts and the settings. Its errors are those of `generate_many`."""
        chosen = parse(DecodeSettings, settings)
        if chosen.beams > 1 and chosen.temperature > 0:
            raise UserError("beam search does not sample; give beams or a temperature, not both")
        if chosen.beams > 1 and chosen.repetition_penalty != 1:
            raise UserError("beam search has no repetition_penalty; drop one of the two")
        if (chosen.top_p < 1 or chosen.top_k) and chosen.temperature == 0:
            raise UserError("top_p and top_k apply only to sampling; give a temperature too")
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
