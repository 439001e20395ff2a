"""One error type, written so that it survives Triton, which passes on only a message."""

import re
from typing import Literal, Self, TypeVar, cast, get_args

import msgspec

T = TypeVar("T")
Code = Literal[
    "invalid_request",
    "context_length_exceeded",
    "too_large",
    "overloaded",
    "rate_limit_exceeded",
    "timeout",
    "unavailable",
    "server_error",
]

_WRITTEN = re.compile(rf"\[({'|'.join(get_args(Code))})(?:\+(\d{{1,18}}))?(?: (\S+))?\] (.*)", re.DOTALL)
# In Triton's words, and in ours.
_POOL_FULL = "Failed to increase the shared memory pool"
SHARED_MEMORY_FULL = "Triton's /dev/shm is full; try again, or send less"
_HALF_A_PAIR = re.compile(
    rb"\\ud(?:[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]\w\w\\ud)[c-f][0-9a-f]{2})", re.IGNORECASE
)
_PATH = re.compile(r" - at (?:`key` in )?`\$(.*)`$")


class WeirError(Exception):
    """A request that was refused or that failed. `param` names the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, code: Code = "invalid_request", retry_after: int = 0
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code
        # The seconds until the same request could pass, where that is known.
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"{self.param}: {self.message}" if self.param else self.message

    def again(self) -> Self:
        """A copy to keep or raise once more, without the frames that a raised one holds on to."""
        return type(self)(self.message, self.param, self.code)

    def written(self) -> str:
        """The form that travels in a Triton error."""
        code = f"{self.code}+{self.retry_after}" if self.retry_after else self.code
        head = f"{code} {self.param}" if self.param else code
        return f"[{head}] {self.message}".encode(errors="replace").decode()

    @classmethod
    def read(cls, text: str) -> Self:
        """The error inside a Triton message, whatever the ensemble put before it."""
        if match := _WRITTEN.search(text):
            return cls(match[4], match[3], cast(Code, match[1]), int(match[2] or 0))
        if _POOL_FULL in text:
            return cls(SHARED_MEMORY_FULL, code="overloaded")
        return cls(text, code="server_error")


class Abandoned(WeirError):
    """The client left while its request was being prepared."""

    def __init__(
        self, message: str = "the client has left", param: str | None = None, code: Code = "unavailable"
    ) -> None:
        super().__init__(message, param, code)


def parse_json(text: bytes | str, field: str, left_out: list[str] | None = None) -> object:
    """JSON that a client sent as `field`.

    Half a surrogate pair, as cutting a text leaves, is read as U+FFFD and noted in `left_out`.
    """
    try:
        data = text.encode() if isinstance(text, str) else text
        try:
            return msgspec.json.decode(data)
        except msgspec.DecodeError:
            # Once escaped backslashes are spelled otherwise, each backslash starts an escape.
            mended, halves = _HALF_A_PAIR.subn(rb"\\ufffd", data.replace(b"\\\\", rb"\u005c"))
            if not halves:
                raise
            value = msgspec.json.decode(mended)
            if left_out is not None:
                left_out.append("surrogate")
            return value
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise WeirError(f"not valid JSON: {error}", field) from None


def checked(value: object, kind: type[T], field: str = "") -> T:
    """`value` as `kind`, or an error that names the place of the mismatch below `field`."""
    try:
        # Lax, because Triton's clients send numbers and booleans as strings.
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        match = _PATH.search(str(error))
        path = (field + (match[1] if match else "")).lstrip(".").replace("[...]", "")
        raise WeirError(_PATH.sub("", str(error)), path or None) from None
