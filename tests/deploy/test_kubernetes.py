"""The manifests against their schemas, and against the compose file, whose commands another test runs."""

import re

import kubernetes_validate
import pytest
import yaml

from tests.deploy.programs import DEPLOY, ROOT
from weir_protocol.settings import from_environment, read_settings

COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
KUSTOMIZATION = yaml.safe_load((DEPLOY / "kustomization.yaml").read_text())
OBJECTS = {
    f"{each['kind']}/{each['metadata']['name']}": each
    for file in KUSTOMIZATION["resources"]
    for each in yaml.safe_load_all((DEPLOY / file).read_text())
}
POD = OBJECTS["Deployment/weir-replicas"]["spec"]["template"]["spec"]
[TRITON], [SHIM] = POD["initContainers"], POD["containers"]
[BALANCER] = OBJECTS["Deployment/weir-balancer"]["spec"]["template"]["spec"]["containers"]


def variables(container):
    return {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}


@pytest.mark.parametrize("version", ["1.29", "1.34"])
@pytest.mark.parametrize("name", OBJECTS)
def test_each_object_fits_its_schema(name, version):
    assert kubernetes_validate.validate(OBJECTS[name], version, strict=True) == version


def test_the_commands_are_the_compose_files_with_triton_kept_inside_the_pod():
    inside = ["--http-address=127.0.0.1", "--grpc-address=127.0.0.1"]
    assert TRITON["args"] == COMPOSE["triton"]["command"] + inside
    assert SHIM["args"] == [part.replace("triton:", "127.0.0.1:") for part in COMPOSE["shim"]["command"]]


def test_the_probes_ask_what_the_compose_files_health_checks_ask():
    assert TRITON["startupProbe"]["exec"]["command"] == COMPOSE["triton"]["healthcheck"]["test"][1:]
    port, path = re.search(r":(\d+)(/\w+)", COMPOSE["shim"]["healthcheck"]["test"][-1]).groups()
    assert SHIM["ports"] == [{"name": "http", "containerPort": int(port)}]
    assert SHIM["readinessProbe"]["httpGet"] == {"path": path, "port": "http"}
    assert TRITON["livenessProbe"]["httpGet"] == {"path": path, "port": int(port)}


def test_the_settings_are_valid_and_a_pod_gets_time_to_drain():
    [literals] = [each["literals"] for each in KUSTOMIZATION["configMapGenerator"] if "literals" in each]
    assert "secretKeyRef" in variables(SHIM)["WEIR_API_KEY"]
    environment = dict(literal.split("=") for literal in literals) | dict.fromkeys(variables(SHIM), "a-key")
    settings = read_settings(from_environment(environment)).server
    assert settings.api_keys == ["a-key"]
    assert POD["terminationGracePeriodSeconds"] > settings.drain_s + 10


@pytest.mark.parametrize(("service", "deployment"), [("weir", "weir-balancer"), ("weir-replicas",) * 2])
def test_each_service_leads_to_the_keyed_port_of_its_pods(service, deployment):
    spec, pod = OBJECTS[f"Service/{service}"]["spec"], OBJECTS[f"Deployment/{deployment}"]["spec"]["template"]
    assert spec["selector"] == pod["metadata"]["labels"]
    [container] = pod["spec"]["containers"]
    assert [port["targetPort"] for port in spec["ports"]] == [port["name"] for port in container["ports"]]


def test_the_balancer_looks_up_the_headless_service():
    given = variables(BALANCER)
    name, port = re.fullmatch(r"([\w-]+)\..*:(\d+)", given["REPLICAS_NAME"]).groups()
    assert OBJECTS[f"Service/{name}"]["spec"]["clusterIP"] == "None"
    assert int(port) == SHIM["ports"][0]["containerPort"]
    assert given["BALANCER_ADDRESS"] == f"0.0.0.0:{BALANCER['ports'][0]['containerPort']}"
