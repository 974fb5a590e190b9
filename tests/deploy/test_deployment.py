"""The deployment files, as far as they can be checked without a container engine."""

import configparser
import ipaddress
import json
import os
import re
import shlex
import stat
import tomllib
from contextlib import ExitStack

import httpx
import kubernetes_validate
import pytest
import yaml

from oncontour.settings import load_settings
from tests.support import scans
from tests.support.backends import NEEDS_DISTRIBUTED_BACKENDS, create_database, run_postgres
from tests.support.environment import (
    ONCONTOUR_COMMAND,
    ROOT,
    find_free_port,
    find_program,
    run_in_background,
    run_program,
    wait_until,
)

COMPOSE = yaml.safe_load((ROOT / "compose.yaml").read_text())
SERVICES = COMPOSE["services"]


def load_pod_spec(name):
    """Return the spec of the Deployment in deploy/kubernetes/`name`.yaml, and of its pods."""
    objects = yaml.safe_load_all((ROOT / f"deploy/kubernetes/{name}.yaml").read_text())
    (spec,) = [item["spec"] for item in objects if item["kind"] == "Deployment"]
    return spec, spec["template"]["spec"]


@pytest.mark.needs("docker-compose")
@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.gpu.yaml"]])
def test_compose_is_valid_and_publishes_two_ports_on_loopback(files):
    options = [part for name in files for part in ("-f", name)]
    services = json.loads(
        run_program("docker-compose", *options, "config", "--format", "json", cwd=ROOT).stdout
    )["services"]
    ports = [
        (port["host_ip"], port["target"])
        for service in services.values()
        for port in service.get("ports", [])
    ]
    assert ports == [("127.0.0.1", 8000), ("127.0.0.1", 11112)]
    assert all("healthcheck" in service for name, service in services.items() if name != "secrets")
    assert services["worker"]["image"] == f"oncontour:{'gpu' if len(files) == 2 else 'cpu'}"
    own_services = [service for service in services.values() if "oncontour" in service["image"]]
    built_tags = [
        f"oncontour:{service['build']['target']}" for service in own_services if "build" in service
    ]
    assert sorted(built_tags) == sorted({service["image"] for service in own_services})
    assert {service["pull_policy"] for service in own_services} == {"never"}


def test_shipped_senders_are_loopback_and_compose_network():
    senders = tomllib.loads((ROOT / "deploy/oncontour.toml").read_text())["dicom"]["senders"]
    networks = [ipaddress.ip_network(sender["address"]) for sender in senders]
    (pool,) = COMPOSE["networks"]["default"]["ipam"]["config"]
    assert [str(network) for network in networks if not network.is_loopback] == [pool["subnet"]]


def test_secrets_are_readable_only_by_their_owner(tmp_path):
    (existing := tmp_path / "postgres/password").parent.mkdir()
    existing.write_text("existing")
    run_program(ONCONTOUR_COMMAND, "secrets", tmp_path, umask=0)
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*/*")] == [0o600] * 5
    assert stat.S_IMODE((tmp_path / "oncontour").stat().st_mode) == 0o700
    assert existing.read_text() == "existing"
    assert SERVICES["redis"]["user"] == "10001"


def test_the_image_has_the_pinned_python():
    version = (ROOT / ".python-version").read_text().strip()
    assert f"FROM python:{version}-slim" in (ROOT / "docker/Dockerfile").read_text()


def test_neither_image_runs_as_root():
    stages = re.split(r"^FROM .* AS ", (ROOT / "docker/Dockerfile").read_text(), flags=re.M)
    users = {stage.split()[0]: re.findall(r"^USER (\d+)", stage, re.M) for stage in stages[1:]}
    assert users["cpu"] == users["gpu"] == ["10001"]


@NEEDS_DISTRIBUTED_BACKENDS
@pytest.mark.needs("redis-cli", "pg_isready")
def test_compose_commands_and_environment_run_a_working_service(tmp_path, monkeypatch):
    """Only paths, host names and ports are replaced, since no containers isolate them."""
    http_port, redis_port = find_free_port(), find_free_port()
    replacements = {
        "/secrets": f"{tmp_path}/secrets",
        "/data": f"{tmp_path}/data",
        "/tmp/alive": f"{tmp_path}/alive",
        "/etc/oncontour.toml": f"{ROOT}/deploy/oncontour.toml",
        "redis:": "127.0.0.1:",
        "postgres:": "127.0.0.1:",
        "0.0.0.0": "127.0.0.1",
        "6379": redis_port,
        "8000": http_port,
        "5432": find_free_port(),
    }

    def localise(text):
        return re.sub(
            "|".join(map(re.escape, replacements)), lambda match: str(replacements[match[0]]), text
        )

    def get_command(name):
        return [localise(part) for part in SERVICES[name]["command"]]

    def get_environment(name):
        variables = SERVICES[name]["environment"] if name in ("gateway", "worker") else {}
        ports = {"ONCONTOUR_HTTP__PORT": str(http_port), "ONCONTOUR_DICOM__PORT": "0"}
        return os.environ | {key: localise(value) for key, value in variables.items()} | ports

    def is_healthy(name):
        kind, *parts = map(localise, SERVICES[name]["healthcheck"]["test"])
        if kind == "CMD":
            parts[0] = ONCONTOUR_COMMAND[0] if parts[0] == "python" else find_program(parts[0])
        check = parts if kind == "CMD" else ["sh", "-c", *parts]
        return run_program(check, check=False, env=get_environment(name)).returncode == 0

    run_program(ONCONTOUR_COMMAND, *get_command("secrets"))
    password = (tmp_path / "secrets/postgres/password").read_text()
    run_program(ONCONTOUR_COMMAND, *get_command("secrets"))
    assert (tmp_path / "secrets/postgres/password").read_text() == password
    # The unchanged hosts, 0.0.0.0, must pass validation.
    with monkeypatch.context() as patch:
        for key, value in SERVICES["gateway"]["environment"].items():
            patch.setenv(key, value if key.endswith("HOST") else localise(value))
        assert load_settings().http.host == "0.0.0.0"

    with ExitStack() as stack:
        create_database(
            stack.enter_context(run_postgres(password, replacements["5432"])), "oncontour", password
        )
        stack.enter_context(
            run_in_background(
                [*get_command("redis"), "--bind", "127.0.0.1"], tmp_path / "log", cwd=tmp_path
            )
        )
        for name in ("gateway", "worker"):
            stack.enter_context(
                run_in_background(
                    [*ONCONTOUR_COMMAND, *get_command(name)],
                    tmp_path / "log",
                    env=get_environment(name),
                )
            )
        for name in ("postgres", "redis", "worker", "gateway"):
            wait_until(lambda name=name: is_healthy(name))
        key = (tmp_path / "secrets/oncontour/http__api_keys__admin").read_text()
        http = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{http_port}", timeout=120, trust_env=False)
        )
        assert http.get("/jobs").status_code == 401
        response = http.post(
            "/segment",
            content=scans.encode_zip(scans.make_thorax_slices()),
            headers={"Authorization": f"Bearer {key}"},
        )
        assert response.json()["status"] == "contoured"


def test_kubernetes_manifests_match_schema():
    names = yaml.safe_load((ROOT / "deploy/kustomization.yaml").read_text())["resources"]
    assert {ROOT / "deploy" / name for name in names} == set((ROOT / "deploy/kubernetes").iterdir())
    manifests = [
        manifest
        for name in names
        for manifest in yaml.safe_load_all((ROOT / "deploy" / name).read_text())
    ]
    for manifest in manifests:
        kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)
    (worker,) = [manifest for manifest in manifests if manifest["metadata"]["name"] == "worker"]
    assert worker["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"] == {
        "nvidia.com/gpu": 1
    }


def test_kubernetes_workers_release_their_gpus_before_an_update():
    assert load_pod_spec("workers")[0]["strategy"] == {"type": "Recreate"}


@pytest.mark.parametrize("name", ["gateway", "workers"])
def test_pod_loads_valid_settings_from_its_mounts(tmp_path, monkeypatch, name):
    _, pod = load_pod_spec(name)
    (container,) = pod["containers"]
    mounts = {
        mount["name"]: tmp_path / mount["mountPath"].lstrip("/")
        for mount in container["volumeMounts"]
    }
    assert mounts.keys() == {volume["name"] for volume in pod["volumes"]}
    for directory in (mounts["tls"], mounts["secrets"]):
        directory.mkdir(parents=True)
    for file_name in ("tls.crt", "tls.key"):
        (mounts["tls"] / file_name).touch()
    (mounts["secrets"] / "http__api_keys__admin").write_text("k" * 48)
    mounts["settings"].write_text((ROOT / "deploy/oncontour.toml").read_text())
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], re.sub("^/", f"{tmp_path}/", variable["value"]))
    http = load_settings().http
    assert http.tls or http.host == "127.0.0.1"


def test_the_systemd_unit_uses_options_that_exist():
    unit = configparser.ConfigParser()
    unit.read(ROOT / "deploy/oncontour.service")
    _, *arguments = shlex.split(unit["Service"]["ExecStart"])
    assert "Usage" in run_program(ONCONTOUR_COMMAND, *arguments, "--help").stdout
    assert unit["Service"]["User"] != "root"
    assert (unit["Service"]["StandardOutput"], unit["Service"]["StandardError"]) == (
        "null",
        "journal",
    )
