"""The fields of a generation config: those that Weir applies, those that do not matter, and the rest."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct

from weir_protocol.options import Count, Penalty, Share

# The most that vLLM takes. Beside the other logits, it leaves a token no chance.
_BAN = -100.0

# They choose how transformers computes or returns the tokens, and not which tokens those are.
_IRRELEVANT = frozenset({
    *("_commit_hash", "_from_model_config", "transformers_version", "trust_remote_code"),
    *("bos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config", "low_memory"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "renormalize_logits", "remove_invalid_values"),
    # Drafts.
    *("use_mtp", "is_assistant", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind", "assistant_ensemble_weight"),
    # These only tune a beam search.
    *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups"),
})  # fmt: skip
# Weir does not apply these. Each has the value at which it does nothing.
_NOT_APPLIED = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "typical_p", "guidance_scale"), 1),
    "encoder_repetition_penalty": 1,
    **dict.fromkeys(("min_length", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("max_length", "max_time", "top_h", "dola_layers", "watermarking_config")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("begin_suppress_tokens", "constraints", "force_words_ids")),
}
# An older transformers wrote its own defaults into `config.json`. They are not the model's choice.
_LIBRARY_DEFAULTS = {"do_sample": False, "top_k": 50, "max_length": 20}


class GenerationConfig(Struct, frozen=True, kw_only=True):
    """The fields that Weir applies, apart from the stop tokens."""

    do_sample: bool = True
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_k: int = 0
    top_p: Share = 1.0
    min_p: Share = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    max_new_tokens: Count = 0
    min_new_tokens: Count = 0
    stop_strings: str | tuple[str, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    # Of these two, only the entries of one token are applied.
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()

    @property
    def stops(self) -> tuple[str, ...]:
        stated = self.stop_strings
        return tuple(filter(None, [stated] if isinstance(stated, str) else stated))

    def biases(self, size: int) -> dict[int, float]:
        """Like transformers and llama.cpp, `bans` and this pass over ids that the model does not have."""
        singles = ((run[0], bias) for run, bias in self.sequence_bias if len(run) == 1)
        return {token: min(max(bias, _BAN), -_BAN) for token, bias in singles if token in range(size)}

    def bans(self, size: int, eos: Collection[int]) -> dict[int, float]:
        """As a bias. As in transformers, a stop token is no bad word."""
        words = (run[0] for run in self.bad_words_ids if len(run) == 1 and run[0] not in eos)
        return {token: _BAN for token in (*self.suppress_tokens, *words) if token in range(size)}

    def not_applied(self, fields: Mapping[str, Any]) -> list[str]:
        """Those of `fields`, from which this was read, that may change a reply elsewhere and do not here."""
        runs = {"bad_words_ids": self.bad_words_ids, "sequence_bias": [run for run, _ in self.sequence_bias]}
        partly = [f"{name} of several tokens" for name, each in runs.items() if any(run[1:] for run in each)]
        others = fields.keys() - _IRRELEVANT - set(self.__struct_fields__)
        return sorted(partly + [name for name in others if fields[name] not in (_NOT_APPLIED.get(name), [])])


def from_model_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The generation fields of a `config.json`, which older checkpoints have nowhere else."""
    names = (*GenerationConfig.__struct_fields__, *_NOT_APPLIED)
    return {
        name: config[name] for name in names if config.get(name) not in (None, _LIBRARY_DEFAULTS.get(name))
    }
