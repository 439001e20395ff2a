"""One server: Triton and the shim, from their start to their end."""

import http.client
import json
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from subprocess import Popen

import psutil

from weir.launcher.addresses import Addresses
from weir.launcher.children import Children
from weir.launcher.log import TritonLog
from weir.launcher.wheel import find_wheel
from weir_protocol.errors import WeirError
from weir_protocol.settings import PREFIX

REPOSITORY = Path(__file__).parents[1] / "model_repository"
_POLL = 0.25


class Server:
    """A server that answers. `model` is the name that it answers to."""

    def __init__(self, model: str, processes: Mapping[str, psutil.Process]) -> None:
        self.model = model
        self._processes = processes

    def watch(self) -> None:
        """Returns only by raising, when one of its processes has died."""
        while True:
            for name, process in self._processes.items():
                if not _alive(process):
                    raise WeirError(f"{name} died, so the server has stopped")
            time.sleep(2 * _POLL)


@contextmanager
def running(
    addresses: Addresses, settings: Mapping[str, str], repository: Path = REPOSITORY
) -> Iterator[Server]:
    """Start a server and wait until it answers. On leaving, nothing of it is left."""
    wheel = find_wheel()
    addresses = addresses.checked()
    environment = _environment(settings)
    memory = f"weir_{secrets.token_hex(6)}_"
    ready = False
    with tempfile.TemporaryDirectory(prefix="weir-") as backends:
        # Triton's Python imports from its working folder first, so that must not be the user's.
        children = Children(backends)
        try:
            wheel.link_backend(Path(backends))
            command = [str(wheel.binary), *_triton_flags(addresses, repository, backends, memory)]
            triton = children.start(command, wheel.environment(environment), capture=True)
            shim = children.start(_shim_command(addresses), environment)
            assert triton.stdout
            log = TritonLog(triton.stdout)
            model = _wait_until_ready(addresses, triton, shim, log)
            ready = log.passing = True
            try:
                yield Server(model, _processes(triton.pid, shim.pid))
            finally:
                log.passing = False
        finally:
            # Triton ignores a signal until its models have loaded.
            children.stop(patiently=ready)
            for file in Path("/dev/shm").glob(f"{memory}*"):
                file.unlink(missing_ok=True)


def _environment(settings: Mapping[str, str]) -> dict[str, str]:
    """Ours with the settings added, and with paths that hold in another working folder."""
    environment = {**os.environ, **{PREFIX + name.upper(): value for name, value in settings.items()}}
    paths = ["WEIR_CHAT_TEMPLATE", "WEIR_DUMP", "HF_HOME", "HF_HUB_CACHE"]
    if os.path.exists(model := environment.get("WEIR_MODEL", "")):
        environment["WEIR_SERVED_MODEL_NAME"] = environment.get("WEIR_SERVED_MODEL_NAME") or model
        paths.append("WEIR_MODEL")
    for name in filter(environment.get, paths):
        environment[name] = os.path.abspath(os.path.expanduser(environment[name]))
    return environment


def _triton_flags(addresses: Addresses, repository: Path, backends: str, memory: str) -> list[str]:
    return [
        f"--model-repository={repository.absolute()}",
        f"--backend-directory={backends}",
        f"--backend-config=python,shm-region-prefix-name={memory}",
        *(f"--{service}-address={addresses.host}" for service in ("http", "grpc", "metrics")),
        f"--http-port={addresses.http_port}",
        f"--grpc-port={addresses.grpc_port}",
        f"--metrics-port={addresses.metrics_port}",
        "--disable-auto-complete-config",
        "--pinned-memory-pool-byte-size=0",
        "--exit-timeout-secs=3",
        # Without these two, Triton writes to stderr past its log.
        "--allow-gpu-metrics=false",
        "--exit-on-error=false",
        # Its log comes to us, which leaves stderr to the models' progress bars and messages.
        "--log-file=/dev/stdout",
        "--log-info=false",
    ]


def _shim_command(addresses: Addresses) -> list[str]:
    triton = f"{addresses.reachable_host}:{addresses.grpc_port}"
    flags = ["--triton", triton, "--host", addresses.host, "--port", str(addresses.port)]
    return [sys.executable, "-m", "weir", "shim", *flags]


def _wait_until_ready(addresses: Addresses, triton: Popen[str], shim: Popen[str], log: TritonLog) -> str:
    """Returns the model's name, once the shim has reached Triton."""
    host = addresses.reachable_host
    while True:
        # Triton opens its ports only when it has tried to load every model.
        status, _ = _get(host, addresses.http_port, "/v2/models/chat/ready")
        if log.failure or status not in (None, 200) or triton.poll() is not None:
            raise WeirError(log.cause())
        if shim.poll() is not None:
            raise WeirError(f"the shim did not start (exit status {shim.returncode})")
        if status:
            status, models = _get(host, addresses.port, "/v1/models")
            if status == 200:
                return str(json.loads(models)["data"][0]["id"])
            if status == 500:
                raise WeirError(f"the server does not work: {models.decode(errors='replace')}")
        time.sleep(_POLL)


def _get(host: str, port: int, path: str) -> tuple[int | None, bytes]:
    try:
        with closing(http.client.HTTPConnection(host, port, timeout=5)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read()
    except (OSError, http.client.HTTPException):
        return None, b""


def _processes(triton: int, shim: int) -> dict[str, psutil.Process]:
    """Triton outlives a model's process, and its requests would then hang, so those are watched too."""
    server = psutil.Process(triton)
    models = {f"a model's process ({child.pid})": child for child in server.children()}
    return {"Triton": server, "the shim": psutil.Process(shim), **models}


def _alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
