"""What a container runs, with no container: a plain `tritonserver`, and a shim apart from it."""

import os
import secrets
import subprocess
import threading
from contextlib import contextmanager
from types import SimpleNamespace

from harness.servers import free_ports, wait_for
from tests.faults.clients import health
from tests.faults.rig import SETTINGS, lone_shim, planted_repository
from weir_cli.launcher.wheel import find_wheel


def plain_triton(model, folder):
    """A function that starts it, and its gRPC address."""
    wheel = find_wheel()
    wheel.link_backend(folder)
    http, grpc, metrics = free_ports(3)
    command = [
        wheel.binary,
        f"--model-repository={planted_repository(folder)}",
        f"--backend-directory={folder}",
        f"--backend-config=python,shm-region-prefix-name=weir_{secrets.token_hex(6)}_",
        *("--http-address=127.0.0.1", f"--http-port={http}"),
        *("--grpc-address=127.0.0.1", f"--grpc-port={grpc}"),
        *("--metrics-address=127.0.0.1", f"--metrics-port={metrics}"),
        *("--disable-auto-complete-config", "--log-info=false", "--exit-timeout-secs=3"),
    ]
    environment = wheel.environment(os.environ | SETTINGS | {"WEIR_MODEL": str(model)})
    return lambda **how: subprocess.Popen(command, env=environment, **how), f"127.0.0.1:{grpc}"


@contextmanager
def restarted_triton(model, folder):
    """A shim that is ready. Its `triton.process` is started again whenever it exits, and shares its log."""
    (start, grpc), stopping = plain_triton(model, folder), threading.Event()
    with lone_shim(grpc, folder) as shim, shim.log_file.open("a") as log:
        shim.triton, shim.switches, shim.model = (
            SimpleNamespace(process=start(stderr=log)),
            folder,
            str(model),
        )

        def restart_policy():
            while not stopping.wait(0.1):
                if shim.triton.process.poll() is not None:
                    shim.triton.process = start(stderr=log)

        (policy := threading.Thread(target=restart_policy)).start()
        try:
            wait_for(lambda: health(shim) == 200, seconds=300, every=0.5)
            yield shim
        finally:
            stopping.set()
            policy.join()
            shim.triton.process.kill()
            shim.triton.process.wait()
