"""Do the controllers read their input? Give each input the masks of another, and measure."""

import math
from dataclasses import dataclass

import numpy as np

from skipnet.hub import model_folder
from skipnet.intervals import paired_interval
from skipnet.lm.language_model import LanguageModel
from skipnet.lm.report.results import ShuffledLosses
from skipnet.lm.runs.evaluation import EvalSet, Evaluation
from skipnet.lm.runs.trained import TrainedRun
from skipnet.lm.training.objectives import predict
from skipnet.lm.training.packing import Encoded, Packer, row_length
from skipnet.lm.training.tunable import load_tunable
from skipnet.transformer.policies import RUN, SKIP, threshold_table


@dataclass(frozen=True)
class Replay:
    """Skips what another input skipped. A longer text goes round that input's tokens again."""

    skipped: np.ndarray

    def thresholds(self, passes: int, layers: int) -> np.ndarray:
        first, later = self.skipped[:1], self.skipped[1:] if len(self.skipped) > 1 else self.skipped
        return np.where([*first, *np.resize(later, (passes - 1, layers))], SKIP, RUN)


def shuffled_answers(eval_set: EvalSet, model: LanguageModel, own: Evaluation) -> Evaluation:
    """Each prompt's answer under the masks that another prompt had in `own`."""
    donors = np.random.default_rng(0).permutation(len(eval_set.prompts))
    answers = [
        eval_set.answer(model.using(Replay(own.answers[donor].skipped)), [prompt], 1)[0]
        for prompt, donor in zip(eval_set.prompts, donors.tolist(), strict=True)
    ]
    return Evaluation(eval_set.task, eval_set.references, answers, own.seconds)


def shuffled_losses(run: TrainedRun, eval_set: EvalSet, model: LanguageModel) -> ShuffledLosses:
    """Nats per reference token, which show a far smaller gap than a score can.

    Prompts swap masks with prompts, and answer tokens with answer tokens.
    """
    encoded = [
        Encoded(prompt, (*model.tokenizer.encode(answer), model.end_tokens[0]))
        for prompt, answer in zip(eval_set.prompts, eval_set.references, strict=True)
    ]
    tokens = max(row_length(encoded), *(example.length for example in encoded))
    rows = Packer(encoded, tokens, seed=0).first_rows(math.inf)
    tunable = load_tunable(model_folder(run.base), run.settings, model.engine.mesh)
    tunable = tunable.holding(run.tuned("joint"))

    def losses_and_masks(thresholds: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        totals, masks = [], []
        for row, table in zip(rows, thresholds, strict=True):
            outcome = predict(tunable, row, table.T[:, None])
            totals.append([outcome.losses.sum(), row.counted.sum()])
            masks.append(np.asarray(outcome.trace.skipped)[:, 0].T)
        return np.array(totals), np.array(masks)

    layers = model.engine.architecture.layers
    own, masks = losses_and_masks([threshold_table(model.policy, tokens, layers)] * len(rows))
    deciders = np.concatenate([row.rows.deciders for row in rows])
    segments = np.concatenate([row.rows.segments for row in rows])
    decides = (deciders == np.arange(tokens)) & (segments > 0)
    for_prompt = np.roll(deciders, 1, axis=1) == deciders
    for kind in (decides & for_prompt, decides & ~for_prompt):
        masks[kind] = np.random.default_rng(0).permutation(masks[kind])
    shuffled, _ = losses_and_masks(list(np.where(masks, SKIP, RUN).astype(np.float32)))

    def mean(totals: np.ndarray) -> float:
        return float(totals[:, 0].sum() / totals[:, 1].sum())

    interval = paired_interval(mean, shuffled, own)
    return {"own": mean(own), "shuffled": mean(shuffled), "interval": interval}
