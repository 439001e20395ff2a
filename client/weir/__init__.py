"""Weir's Python client. The names below are its whole public surface."""

from weir.client import AsyncClient, Client
from weir.wire import Prompt
from weir_protocol.deltas import CallDelta, Delta, Intervention, Logprob, Usage, join
from weir_protocol.errors import WeirError
from weir_protocol.options import Options
from weir_protocol.request import ModelInfo, Tokenized

__all__ = [
    "AsyncClient",
    "CallDelta",
    "Client",
    "Delta",
    "Intervention",
    "Logprob",
    "ModelInfo",
    "Options",
    "Prompt",
    "Tokenized",
    "Usage",
    "WeirError",
    "join",
]
