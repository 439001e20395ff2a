"""A blocking reply, from its first delta to its last, and the limit on its size."""

from weir_protocol.deltas import Delta, Logprob, join
from weir_protocol.errors import WeirError
from weir_protocol.options import Options

# What each counts toward `max_reply_bytes`: about what it takes to hold, in the shim and in postprocess.
_LOGPROB_BYTES, _ALTERNATIVE_BYTES, _ID_BYTES = 160, 64, 40
# A delta takes hundreds of bytes even if it has one token, so this many are joined.
_RUN = 16


class HeldReply:
    def __init__(self, most_bytes: int, copies: int = 1) -> None:
        """`copies` is how many times the response has each logprob."""
        self.size = 0
        self._most_bytes, self._copies = most_bytes, copies
        # By choice, the deltas that are joined as far as they will be, and those after them.
        self._choices: dict[int, tuple[list[Delta], list[Delta]]] = {}

    def count(self, delta: Delta) -> None:
        """Call it before the delta's logprobs are put into a smaller form."""
        self.size += len(delta.reasoning) + len(delta.content) + sum(len(c.arguments) for c in delta.calls)
        self.size += _ID_BYTES * (len(delta.token_ids) + len(delta.prompt_token_ids))
        self.size += self._copies * sum(map(_size, delta.logprobs + delta.prompt_logprobs))
        _check(self.size, self._most_bytes)

    def add(self, delta: Delta) -> None:
        """Only deltas with one kind of text are joined, so the order of the kinds is kept."""
        done, run = self._choices.setdefault(delta.index, ([], []))
        if run and (len(run) == _RUN or (kinds := _kinds(delta)) != _kinds(run[0]) or sum(kinds) > 1):
            done.append(join(run))
            run.clear()
        run.append(delta)

    def take(self) -> list[list[Delta]]:
        """Each choice's deltas, in the order of the choices."""
        choices, self._choices = self._choices, {}
        return [done + run for _, (done, run) in sorted(choices.items())]


def check_least_size(options: Options, most_bytes: int, room: int, prompt: int = 0, prompts: int = 1) -> None:
    """Refuses a request whose own numbers take its reply past the limit. Most stop far below `max_tokens`.

    `prompt` is a prompt's length, if it is known, and `room` the tokens that fit after it.
    """
    tokens = options.min_tokens
    if options.ignore_eos and not (options.stop or options.stop_token_ids or options.constrains_answer):
        tokens = tokens if options.replay else room if options.max_tokens is None else options.max_tokens
    size = sum(
        count * (_LOGPROB_BYTES + _ALTERNATIVE_BYTES * top)
        for count, top in ((min(tokens, room), options.logprobs), (prompt, options.prompt_logprobs))
        if top is not None
    )
    _check(prompts * options.n * size, most_bytes)


def _check(size: int, most: int) -> None:
    if size > most:
        limit = f"the limit of {most:,} bytes (max_reply_bytes) for one that is not streamed"
        raise WeirError(
            f"the reply is over {limit}; stream it, or ask for fewer tokens or logprobs", "stream"
        )


def _size(entry: Logprob) -> int:
    return _LOGPROB_BYTES + _ALTERNATIVE_BYTES * len(entry.top)


def _kinds(delta: Delta) -> tuple[bool, bool, bool]:
    return bool(delta.reasoning), bool(delta.content), bool(delta.calls)
