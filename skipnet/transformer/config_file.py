"""A model's config.json, read so that no setting can be ignored by accident."""

import re
from typing import Any

from pydantic import PositiveInt, TypeAdapter, ValidationError

from runkit.errors import UserError

_HARMLESS = re.compile(
    # Bookkeeping.
    r"_.*|.*(_version|_token_id)|(torch_)?dtype|auto_map|name|tokenizer_class|is_llama_config"
    r"|transformers\.js_config|unsloth_.*"
    # Training, and heads that we do not load.
    r"|.*(dropout.*|_pdrop)|layerdrop|init(ializer_range|_std)|gradient_checkpointing"
    r"|summary_.*|id2label|label2id|num_labels|problem_type|finetuning_task"
    # How transformers runs a model, and what it returns.
    r"|use_(cache|bfloat16|flash_attention(_2)?)|attn_implementation|pretraining_tp|torchscript"
    r"|reorder_and_upcast_attn|chunk_size_feed_forward|tf_legacy_loss|is_decoder"
    r"|output_(past|attentions|hidden_states|scores)|return_dict(_in_generate)?"
    # Decoding defaults, which our flags replace.
    r"|task_specific_params|prefix|do_sample|(max|min)_(length|new_tokens)|temperature|top_[kp]"
    r"|typical_p|num_(beams|beam_groups|return_sequences)|early_stopping|remove_invalid_values"
    r"|.*(repetition|length|diversity)_penalty|.*no_repeat_ngram_size|bad_words_ids"
    r"|(begin_)?suppress_tokens"
    # Left from the code that first trained a model. transformers does not read them.
    r"|n_ctx|n_special|predict_special_tokens|max_sequence_length|ff_factor"
)
_NEUTRAL = {
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "tie_encoder_decoder": False,
    "pruned_heads": {},
    "partial_rotary_factor": 1,
    "use_sliding_window": False,
    "use_mrope": False,
    "scale_embeddings": False,
}
"""Settings that are harmless at this value alone."""
_REQUIRED: Any = object()


class ConfigFile:
    """Remembers which settings were read; `finish` refuses the others."""

    def __init__(self, values: dict[str, Any], source: object) -> None:
        self._unread = {key: value for key, value in values.items() if value is not None}
        self._null = values.keys() - self._unread.keys()
        self.source = source

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        if key not in self._unread:
            if default is _REQUIRED:
                raise UserError(f"{self.source}: lacks {key}; restore the model's own file")
            return default
        value = self._unread.pop(key)
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise UserError(f"{self.source}: {key} = {value!r} is unsupported: {cause}") from None

    def size(self, key: str, default: Any = _REQUIRED) -> int:
        return self.get(key, PositiveInt, default)

    def limit(self, key: str, default: int) -> int | None:
        """A size where null means no limit, though a missing key means `default`."""
        return None if key in self._null else self.size(key, default)

    def flag(self, key: str, default: bool) -> bool:
        return self.get(key, bool, default)

    def expect(self, key: str, value: Any) -> None:
        """A setting of which only one value is implemented."""
        if (found := self._unread.pop(key, value)) != value:
            raise UserError(f"{self.source}: {key} = {found!r} is unsupported; only {value!r} is")

    def finish(self) -> None:
        ignored = [
            key
            for key, value in self._unread.items()
            if not _HARMLESS.fullmatch(key) and value != _NEUTRAL.get(key)
        ]
        if ignored:
            raise UserError(
                f"{self.source}: {', '.join(ignored)} would be ignored; if that leaves the "
                "model's outputs unchanged, remove it from a local copy"
            )
