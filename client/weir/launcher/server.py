"""Starts Triton and the shim, and waits until both answer."""

import json
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from subprocess import Popen

from weir.launcher.addresses import Addresses
from weir.launcher.children import Children
from weir.launcher.log import TritonLog
from weir.launcher.supervisor import POLL, Supervisor, get
from weir.launcher.wheel import find_wheel
from weir_protocol.errors import WeirError
from weir_protocol.settings import PREFIX, from_environment, read_settings

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the configs and adapters inside the package. An editable install uses the checkout's.
REPOSITORY = _PACKAGE / "model_repository"
if not (REPOSITORY / "chat" / "config.pbtxt").exists():
    REPOSITORY = _PACKAGE.parents[1] / "model_repository"


@contextmanager
def running(
    addresses: Addresses, settings: Mapping[str, str], repository: Path = REPOSITORY
) -> Iterator[Supervisor]:
    """Start a server and wait until it answers. On exit, its processes and temporary files are removed."""
    wheel = find_wheel()
    environment = _environment(settings)
    keys = read_settings(from_environment(environment)).server.keys
    keyless = {name: value for name, value in environment.items() if name != f"{PREFIX}API_KEY"}
    addresses = addresses.checked(keyed=bool(keys))
    shm_prefix = f"weir_{secrets.token_hex(6)}_"
    ready = False
    with tempfile.TemporaryDirectory(prefix="weir-") as backends:
        # Triton's Python imports from its working folder first, so that must not be the user's.
        children = Children(backends, shm_prefix)
        try:
            wheel.link_backend(Path(backends))
            command = [str(wheel.binary), *_triton_flags(addresses, repository, backends, shm_prefix)]
            triton = children.start(command, wheel.environment(keyless), capture=True)
            shim = children.start(_shim_command(addresses), environment)
            assert triton.stdout
            log = TritonLog(triton.stdout)
            model = _wait_until_ready(addresses, keys, triton, shim, log)
            ready = log.passing = True
            try:
                yield Supervisor(model, addresses, triton, shim)
            finally:
                log.passing = False
        finally:
            # Triton ignores a signal until its models have loaded.
            children.stop(patiently=ready)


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


def _triton_flags(addresses: Addresses, repository: Path, backends: str, shm_prefix: str) -> list[str]:
    return [
        f"--model-repository={repository.absolute()}",
        f"--backend-directory={backends}",
        f"--backend-config=python,shm-region-prefix-name={shm_prefix}",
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


def _wait_until_ready(
    addresses: Addresses, keys: list[str], triton: Popen[str], shim: Popen[str], log: TritonLog
) -> str:
    """Returns the model's name, once the shim has reached Triton."""
    headers = {"x-api-key": keys[0]} if keys else {}
    while True:
        # Triton opens its ports only when it has tried to load every model.
        status, _ = get(addresses.http, "/v2/models/chat/ready")
        if log.failure or status not in (None, 200) or triton.poll() is not None:
            raise WeirError(log.cause())
        if shim.poll() is not None:
            raise WeirError(f"the shim did not start (exit status {shim.returncode})")
        if status:
            status, models = get(addresses.shim, "/v1/models", headers)
            if status == 200:
                return str(json.loads(models)["data"][0]["id"])
            if status not in (None, 503):
                raise WeirError(f"the server does not work: {models.decode(errors='replace')}")
        time.sleep(POLL)
