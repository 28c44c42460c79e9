"""A model's config.json, read so that no setting can be ignored by accident."""

import re
from typing import Any

from pydantic import PositiveInt, TypeAdapter, ValidationError

from runkit.errors import UserError

# Bookkeeping, training-only settings, and decoding defaults, which our flags replace.
_HARMLESS = re.compile(
    r"_.*|.*(_version|_token_id|dropout|_pdrop)|summary_.*|init(ializer_range|_std)|layerdrop"
    r"|(torch_)?dtype|use_cache|auto_map|id2label|label2id|task_specific_params|prefix|n_ctx"
    r"|gradient_checkpointing|pretraining_tp|reorder_and_upcast_attn|is_llama_config"
    r"|transformers\.js_config|output_(past|attentions|hidden_states)|return_dict"
    r"|do_sample|max_length|temperature|top_[kp]"
)
_REQUIRED: Any = object()


class ConfigFile:
    """Remembers which settings were read; `finish` refuses the others."""

    def __init__(self, values: dict[str, Any], source: object) -> None:
        self._unread = {key: value for key, value in values.items() if value is not None}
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

    def flag(self, key: str, default: bool) -> bool:
        return self.get(key, bool, default)

    def expect(self, key: str, value: Any) -> None:
        """A setting of which only one value is implemented."""
        if (found := self._unread.pop(key, value)) != value:
            raise UserError(f"{self.source}: {key} = {found!r} is unsupported; only {value!r} is")

    def finish(self) -> None:
        if ignored := [key for key in self._unread if not _HARMLESS.fullmatch(key)]:
            raise UserError(
                f"{self.source}: {', '.join(ignored)} would be ignored; if that leaves the "
                "model's outputs unchanged, remove it from a local copy"
            )
