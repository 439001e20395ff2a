"""Starts Triton and the shim, with their flags and their environment."""

import os
import secrets
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from weir.launcher.addresses import Addresses
from weir.launcher.children import Child
from weir.launcher.supervisor import Supervisor
from weir.launcher.triton import Triton
from weir.launcher.wheel import find_wheel
from weir_protocol.carriers import LOG_TOKEN
from weir_protocol.errors import WeirError
from weir_protocol.settings import PREFIX
from weir_runtime.patience import patient
from weir_runtime.resources import raise_file_limit

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the configs and adapters inside the package. An editable install uses the checkout's.
REPOSITORY = _PACKAGE / "model_repository"
if not (REPOSITORY / "chat" / "config.pbtxt").exists():
    REPOSITORY = _PACKAGE.parents[1] / "model_repository"


@contextmanager
def running(
    addresses: Addresses, settings: Mapping[str, str], repository: Path = REPOSITORY
) -> Iterator[Supervisor]:
    """Start a server on `checked` addresses. On exit, its processes and temporary files are removed."""
    wheel = find_wheel()
    environment = _environment(settings) | {LOG_TOKEN: secrets.token_hex(16)}
    keyless = {name: value for name, value in environment.items() if name != f"{PREFIX}API_KEY"}
    raise_file_limit()
    # Triton's Python imports from its working folder first, so that must not be the user's.
    with _temporary_folder() as folder:
        command = [str(wheel.binary), *_triton_flags(addresses, repository, folder)]

        def start_triton() -> Triton:
            # Afresh each time, since a machine that cleans up old temporary files may have removed them.
            wheel.link_backend(Path(folder))
            return Triton(command, patient(wheel.environment(keyless), Path(folder)), folder, addresses)

        start_shim = partial(Child, _shim_command(addresses), environment, folder, drains=True)
        supervisor = Supervisor(addresses, start_triton, start_shim)
        try:
            yield supervisor
        finally:
            supervisor.stop()


def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="weir-")
    except OSError as error:
        raise WeirError(f"must name a folder that can be written: {error.strerror}", "TMPDIR") from None


def _environment(settings: Mapping[str, str]) -> dict[str, str]:
    """This process's environment plus the settings, with paths made absolute for the children."""
    environment = {**os.environ, **{PREFIX + name.upper(): value for name, value in settings.items()}}
    paths = ["WEIR_CHAT_TEMPLATE", "WEIR_CHAT_FORMAT", "WEIR_DUMP", "HF_HOME", "HF_HUB_CACHE"]
    if os.path.exists(model := environment.get("WEIR_MODEL", "")):
        environment["WEIR_SERVED_MODEL_NAME"] = environment.get("WEIR_SERVED_MODEL_NAME") or model
        paths.append("WEIR_MODEL")
    for name in filter(environment.get, paths):
        environment[name] = os.path.abspath(os.path.expanduser(environment[name]))
    return environment


def _triton_flags(addresses: Addresses, repository: Path, backends: str) -> list[str]:
    return [
        f"--model-repository={repository.absolute()}",
        f"--backend-directory={backends}",
        f"--http-address={addresses.triton_host}",
        f"--grpc-address={addresses.triton_host}",
        f"--metrics-address={addresses.host}",
        f"--http-port={addresses.http_port}",
        f"--grpc-port={addresses.grpc_port}",
        f"--metrics-port={addresses.metrics_port}",
        "--disable-auto-complete-config",
        "--pinned-memory-pool-byte-size=0",
        "--exit-timeout-secs=3",
        # Without these two, Triton writes directly to stderr and bypasses its log.
        "--allow-gpu-metrics=false",
        "--exit-on-error=false",
        # The launcher reads the log from stdout, which leaves stderr to the models' own output.
        "--log-file=/dev/stdout",
        "--log-info=false",
    ]


def _shim_command(addresses: Addresses) -> list[str]:
    flags = ["--triton", addresses.grpc, "--host", addresses.host, "--port", str(addresses.port)]
    return [sys.executable, "-m", "weir", "shim", *flags, "--metrics", addresses.metrics]
