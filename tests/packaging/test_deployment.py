"""The deployment files agree with the server that they start."""

import json
import re
from pathlib import Path

import pytest
import trustme
import typer
import yaml

import lossd
from lossd_server.cli import app
from lossd_server.service.config import Config
from tests.servers import run_server
from tests.service.callers import assert_evaluate_succeeds, make_batch

DOCKER_DIRECTORY = Path(__file__).parents[2] / "docker"


@pytest.mark.parametrize("filename", ["Dockerfile", "compose.yaml", "kubernetes/cpu/lossd.yaml"])
def test_environment_variables_are_server_options(filename):
    supported_variables = {option.envvar for option in typer.main.get_command(app).commands["serve"].params}
    configured_variables = set(re.findall(r"LOSSD_\w+", (DOCKER_DIRECTORY / filename).read_text()))
    assert configured_variables
    assert configured_variables <= supported_variables


@pytest.mark.parametrize(
    ("filename", "setting"),
    [("compose.yaml", "stop_grace_period"), ("kubernetes/cpu/lossd.yaml", "terminationGracePeriodSeconds")],
)
def test_grace_period_exceeds_drain_timeout(filename, setting):
    (seconds,) = re.findall(rf"{setting}: (\d+)", (DOCKER_DIRECTORY / filename).read_text())
    assert int(seconds) > Config.drain_timeout


def read_manifest(kind):
    directory = DOCKER_DIRECTORY / "kubernetes/cpu"
    filenames = yaml.safe_load((directory / "kustomization.yaml").read_text())["resources"]
    documents = [item for name in filenames for item in yaml.safe_load_all((directory / name).read_text())]
    return next(document["spec"] for document in documents if document["kind"] == kind)


@pytest.fixture(scope="module")
def pod_server(tmp_path_factory):
    """A server on loopback with the variables and Secrets of the Kubernetes pod, and a client of it."""
    root, authority = tmp_path_factory.mktemp("pod"), trustme.CA()
    certificate = authority.issue_cert("lossd")
    secrets = {
        "lossd-tokens": {"tokens": b"secret"},
        "lossd-tls": {
            "tls.crt": certificate.cert_chain_pems[0].bytes(),
            "tls.key": certificate.private_key_pem.bytes(),
        },
    }
    pod = read_manifest("Deployment")["template"]["spec"]
    (container,) = pod["containers"]
    mount_paths = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    for volume in pod["volumes"]:
        if "secret" in volume:
            (directory := Path(f"{root}{mount_paths[volume['name']]}")).mkdir(parents=True)
            for name, contents in secrets[volume["secret"]["secretName"]].items():
                (directory / name).write_bytes(contents)
    variables = {
        item["name"]: f"{root}{item['value']}" for item in container["env"] if item["value"][0] == "/"
    }
    with run_server(env=variables) as server:
        tls = lossd.TLS(authority.cert_pem.bytes(), server_name="lossd")
        yield server, lossd.Client(server.address, token="secret", tls=tls)


def test_kubernetes_pod_requires_tls(pod_server):
    server, client = pod_server
    assert_evaluate_succeeds(client)
    with pytest.raises(lossd.Unavailable, match="requires TLS"):
        lossd.Client(server.address, token="secret").info(timeout=1)


def test_network_policy_selects_the_pod_and_restricts_each_port():
    policy, pod = read_manifest("NetworkPolicy"), read_manifest("Deployment")["template"]
    assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert all(rule["from"] for rule in policy["ingress"])
    assert {port["port"] for rule in policy["ingress"] for port in rule["ports"]} == {
        port["name"] for port in pod["spec"]["containers"][0]["ports"]
    }


def test_dashboard_and_alerts_use_exported_metrics(pod_server):
    server, client = pod_server
    with pytest.raises(lossd.InvalidInput):
        client.evaluate(*make_batch(), top_k=3)
    exported_names = set(re.findall(r"^\w+", server.fetch_metrics_page(), re.MULTILINE))
    dashboard = json.loads((DOCKER_DIRECTORY / "monitoring/dashboard.json").read_text())
    (group,) = yaml.safe_load((DOCKER_DIRECTORY / "monitoring/alerts.yaml").read_text())["groups"]
    for queries in group["rules"], [target for panel in dashboard["panels"] for target in panel["targets"]]:
        names = set(re.findall(r"\b(?:lossd|process)_\w+", " ".join(query["expr"] for query in queries)))
        assert len(names) > 3
        assert names <= exported_names
