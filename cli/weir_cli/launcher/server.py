"""Starts Triton and the shim, with their environment."""

import ctypes
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import weir
from weir_cli.launcher.addresses import Addresses
from weir_cli.launcher.supervisor import Supervisor
from weir_cli.launcher.triton import Triton
from weir_protocol.carriers import LOG_TOKEN
from weir_protocol.settings import PREFIX
from weir_runtime.resources import raise_file_limit

_PR_SET_PDEATHSIG = 1
_PACKAGE = Path(weir.__file__).parent
# A wheel carries the configs and adapters inside the package. An editable install uses the checkout's.
REPOSITORY = _PACKAGE / "model_repository"
if not (REPOSITORY / "chat" / "config.pbtxt").exists():
    REPOSITORY = _PACKAGE.parents[1] / "model_repository"


@contextmanager
def running(
    addresses: Addresses, settings: Mapping[str, str], repository: Path = REPOSITORY
) -> Iterator[Supervisor]:
    """Start a server on `checked` addresses. On exit, its processes and temporary files are removed."""
    # This Triton serves nobody else, and is started again only when it exits.
    environment = _environment({**settings, "kill_stuck_triton": "true"}) | {LOG_TOKEN: secrets.token_hex(16)}
    keyless = {name: value for name, value in environment.items() if name != f"{PREFIX}API_KEY"}
    raise_file_limit()
    supervisor = Supervisor(
        addresses,
        partial(Triton, addresses, keyless, repository),
        partial(_start_shim, addresses, environment),
    )
    try:
        yield supervisor
    finally:
        supervisor.stop()


def _environment(settings: Mapping[str, str]) -> dict[str, str]:
    """This process's environment plus the settings, with paths made absolute for the children."""
    environment = {**os.environ, **{PREFIX + name.upper(): value for name, value in settings.items()}}
    paths = ["WEIR_CHAT_TEMPLATE", "WEIR_CHAT_FORMAT", "WEIR_DUMP", "WEIR_KEYS", "HF_HOME", "HF_HUB_CACHE"]
    if os.path.exists(model := environment.get("WEIR_MODEL", "")):
        environment["WEIR_SERVED_MODEL_NAME"] = environment.get("WEIR_SERVED_MODEL_NAME") or model
        paths.append("WEIR_MODEL")
    for name in filter(environment.get, paths):
        environment[name] = os.path.abspath(os.path.expanduser(environment[name]))
    return environment


def _start_shim(addresses: Addresses, environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    flags = ["--triton", addresses.grpc, "--host", addresses.host, "--port", str(addresses.port)]
    prctl = ctypes.CDLL(None).prctl
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "weir", "shim", *flags, "--metrics", addresses.metrics],
        env=environment,
        stdin=subprocess.DEVNULL,
        # Shields it from Ctrl-C.
        start_new_session=True,
        # It drains if the launcher is killed. This takes no lock, so other threads cannot block it.
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),
    )
