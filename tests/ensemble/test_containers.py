"""The compose file's command lines, run on the wheel's Triton with no container around them."""

import fnmatch
import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

import httpx
import yaml
from packaging.version import Version

from harness.servers import free_ports, wait_for
from weir_cli.launcher.server import REPOSITORY
from weir_cli.launcher.wheel import find_wheel
from weir_protocol.settings import from_environment, read_settings
from weir_protocol.settings.server import ServerSettings

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def test_ports_are_published_on_loopback_only():
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert {port.split(":")[0] for port in ports} == {"127.0.0.1"}


def test_every_mounted_file_exists():
    mounts = [mount.split(":") for service in SERVICES.values() for mount in service.get("volumes", [])]
    assert {(ROOT / source).is_file() for source, *_ in mounts if source.startswith(".")} == {True}


def test_the_shim_gets_time_to_drain_before_triton_is_stopped():
    assert "triton" in SERVICES["shim"]["depends_on"]
    assert int(SERVICES["shim"]["stop_grace_period"].removesuffix("s")) > ServerSettings().drain_s + 5


def test_the_image_runs_the_same_command_as_the_compose_file():
    command = re.search(r"^CMD (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1]
    assert json.loads(command) == SERVICES["triton"]["command"]


def is_copied(path):
    """Whether `COPY .` takes it. In .dockerignore, the last rule that matches it or its folder decides."""
    rules = re.findall(r"(?m)^(!?)([^#\n]+)", (ROOT / ".dockerignore").read_text())
    places = [str(place) for place in (Path(path), *Path(path).parents[:-1])]
    kept = [bool(keep) for keep, pattern in rules if fnmatch.filter(places, pattern)]
    return (ROOT / path).exists() and kept[-1]


def test_the_image_gets_every_file_of_the_wheel():
    wheel = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = ["pyproject.toml", PROJECT["project"]["readme"], *wheel["packages"], *wheel["force-include"]]
    assert [path for path in needed if not is_copied(path)] == []
    assert not is_copied("tests")


def test_the_image_installs_the_versions_that_the_tests_ran_on():
    steps = re.sub(r"(?m)^ *#.*\n|\\\n", "", (ROOT / "Dockerfile").read_text())
    [context] = re.findall(r"(?m)^COPY \. (\S+)", steps)
    [install] = [shlex.split(each) for each in re.findall(r"pip install [^&;\n]*", steps)]
    constraints = Path(install[install.index("--constraint") + 1]).relative_to(context)
    assert is_copied(constraints)
    pins = dict(re.findall(r"(?m)^([\w-]+)==(\S+)", (ROOT / constraints).read_text()))
    for name in ("torch", "transformers", "numba", "llguidance", "uvicorn"):
        assert pins[name] == Version(metadata.version(name)).public, name


def test_the_vllm_profile_serves_one_model_and_gives_only_vllm_a_gpu():
    vllm, triton, shim = (SERVICES[name] for name in ("vllm", "vllm-triton", "vllm-shim"))
    given = {name: "" if value.startswith("$") else value for name, value in triton["environment"].items()}
    settings = read_settings(from_environment(given)).engine
    assert vllm["command"][0] == f"${{WEIR_MODEL:-{settings.model}}}"
    assert f"{settings.engine_url}/health".replace("vllm", "127.0.0.1") in vllm["healthcheck"]["test"][-1]
    assert [bool(each.get("deploy")) for each in (vllm, triton, shim)] == [True, False, False]
    assert f"{triton['networks']['default']['aliases'][0]}:8001" in shim["command"]


def test_the_commands_serve_a_request_and_the_health_checks_tell_the_truth(tiny_model, tmp_path):
    wheel = find_wheel()
    wheel.link_backend(tmp_path)
    port, http, grpc = free_ports(3)
    here = {
        "tritonserver": wheel.binary,
        "python3": sys.executable,
        "=/models": f"={REPOSITORY}",
        "triton:8001": f"127.0.0.1:{grpc}",
        "0.0.0.0": "127.0.0.1",
        "8000": http,
        "9000": port,
    }

    def local(command):
        return [re.sub("|".join(map(re.escape, here)), lambda m: str(here[m[0]]), part) for part in command]

    def healthy(name):
        _, *command = SERVICES[name]["healthcheck"]["test"]
        return subprocess.run(local(command), capture_output=True).returncode == 0

    triton = [
        *local(SERVICES["triton"]["command"]),
        f"--backend-directory={tmp_path}",
        *("--http-address=127.0.0.1", f"--http-port={http}"),
        *("--grpc-address=127.0.0.1", f"--grpc-port={grpc}"),
        *("--metrics-address=127.0.0.1", f"--metrics-port={free_ports(1)[0]}"),
    ]
    shell = {"WEIR_MODEL": str(tiny_model), "WEIR_API_KEY": "a-key"}
    assert not healthy("triton")
    assert not healthy("shim")
    with ExitStack() as stack:
        for name, command in {"triton": triton, "shim": local(SERVICES["shim"]["command"])}.items():
            passed = {
                key: shell.get(key, "") for key in SERVICES[name]["environment"] if key.startswith("WEIR_")
            }
            environment = wheel.environment(os.environ | passed)
            stack.callback(stack.enter_context(subprocess.Popen(command, env=environment)).terminate)
        wait_for(lambda: healthy("triton") and healthy("shim"), seconds=300, every=1)
        body = {"model": str(tiny_model), "prompt": "Hi", "max_tokens": 3, "ignore_eos": True}
        url = f"http://127.0.0.1:{port}/v1/completions"
        assert httpx.post(url, json=body, timeout=60).status_code == 401
        reply = httpx.post(url, json=body, headers={"x-api-key": "a-key"}, timeout=60).json()
        assert reply["usage"]["completion_tokens"] == 3
