"""Builds the CPU image, starts its server and calls it from the host: `make docker-check`.

Uses Docker if a Docker engine is running, and Buildah otherwise. $BASE overrides the base image. Without
$BASE, Buildah creates a base image with debootstrap, which requires root but no image registry.
"""

import json
import os
import secrets
import shutil
import socket
import ssl
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import isclose
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import lossd

ROOT = Path(__file__).resolve().parent.parent
IMAGE = "lossd-check"
BUILD_OPTIONS = ("--file", ROOT / "docker/Dockerfile", "--target", "cpu", "--tag", IMAGE)
DEBIAN_RELEASE = "trixie"
"""Debian 13, the first release whose Python (3.13) satisfies `requires-python`."""
SCORES, LABELS = [[3.2, 5.1, -1.7], [1.3, 4.9, 2.0], [2.2, 2.5, -3.1]], [0, 1, 2]
VARIABLES = ("LOSSD_TOKEN_FILE=/run/secrets/tokens", "LOSSD_SHARED_MEMORY_SOCKET=/run/lossd/cpu.sock")


class Container(NamedTuple):
    serve_command: Sequence[Any]
    exec_prefix: Sequence[Any]
    """Prepended to a command to run it in the server's container."""
    image_config: dict[str, Any]


def run_command(*command: Any) -> None:
    subprocess.run(command, check=True)


def capture_output(*command: Any) -> str:
    return subprocess.check_output(command, text=True).strip()


def report_check(passed: object, description: str) -> None:
    """Prints the outcome of one check, and exits if it failed."""
    if not passed:
        raise SystemExit(f"failed: {description}")
    print(f"ok: {description}", flush=True)


def repeat_option(option: str, values: Sequence[str]) -> list[str]:
    return [f"{option}={value}" for value in values]


@contextmanager
def build_with_docker(directory: Path, base_image: str | None, port: int) -> Iterator[Container]:
    build_arguments = [f"--build-arg=BASE={base_image}"] if base_image else []
    run_command("docker", "build", *build_arguments, *BUILD_OPTIONS, ROOT)
    container_name = f"{IMAGE}-{port}"
    command = ["docker", "run", f"--name={container_name}", "--read-only", "--cap-drop=ALL", "--tmpfs=/tmp"]
    command += ["--volume=/run/lossd", f"--volume={directory}/tokens:/run/secrets/tokens:ro"]
    command += [f"--publish=127.0.0.1:{port}:50051", *repeat_option("--env", VARIABLES), IMAGE]
    config = json.loads(capture_output("docker", "inspect", IMAGE))[0]["Config"]
    try:
        yield Container(command, ["docker", "exec", container_name], config)
    finally:
        run_command("docker", "rm", "--force", "--volumes", container_name)


def bootstrap_base_image(buildah: Sequence[str]) -> str:
    """Creates a minimal Debian image with Python, and returns its name."""
    container_name, image_name = capture_output(*buildah, "from", "scratch"), "localhost/lossd-base"
    root_directory = capture_output(*buildah, "mount", container_name)
    packages = "--include=python3,python3-venv,ca-certificates"
    capture_output("debootstrap", "--variant=minbase", packages, DEBIAN_RELEASE, root_directory)
    run_command(*buildah, "config", "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin", container_name)
    run_command(*buildah, "commit", "--quiet", "--rm", container_name, image_name)
    return image_name


@contextmanager
def build_with_buildah(directory: Path, base_image: str | None, port: int) -> Iterator[Container]:
    buildah = ("buildah", "--storage-driver=vfs", f"--root={directory}/images", f"--runroot={directory}/run")
    base_image = base_image or bootstrap_base_image(buildah)
    # pip in the container uses the host's CA certificates.
    ca_volume = f"--volume={ssl.get_default_verify_paths().cafile}:/etc/ssl/certs/ca-certificates.crt:ro"
    options = ("--isolation=chroot", "--format=docker", ca_volume, f"--build-arg=BASE={base_image}")
    run_command(*buildah, "build", *options, *BUILD_OPTIONS, ROOT)
    config = json.loads(capture_output(*buildah, "inspect", "--type=image", IMAGE))["Docker"]["config"]
    container_name = capture_output(*buildah, "from", IMAGE)

    volumes = [f"{directory}/tokens:/run/secrets/tokens:ro"]
    for mount_point in ("/var/cache/lossd", "/run/lossd", "/tmp"):
        volume = Path(tempfile.mkdtemp(dir=directory))
        volume.chmod(0o777)
        volumes.append(f"{volume}:{mount_point}")
    # A chroot shares the host's network.
    variables = (*VARIABLES, f"LOSSD_LISTEN=127.0.0.1:{port}", f"LOSSD_ADDRESS=127.0.0.1:{port}")
    exec_prefix = [*buildah, "run", "--isolation=chroot", *repeat_option("--volume", volumes)]
    exec_prefix += [*repeat_option("--env", variables), container_name, "--"]
    # `buildah run` ignores the entry point, and cannot mount the root file system read-only.
    yield Container([*exec_prefix, *config["Entrypoint"], *config["Cmd"]], exec_prefix, config)
    root_directory = capture_output(*buildah, "mount", container_name)
    written_paths = capture_output("find", root_directory, "-type", "f", "-user", "10001")
    report_check(not written_paths, "the server wrote no file outside its volumes")


def requires_token(address: str) -> bool:
    try:
        with lossd.Client(address) as client:
            client.info()
    except lossd.Unauthenticated:
        return True
    return False


def check_container(container: Container, address: str, token: str) -> None:
    def run_in_container(*command: str) -> str:
        return capture_output(*container.exec_prefix, *command)

    with ExitStack() as cleanup:
        server = subprocess.Popen(container.serve_command, stdout=subprocess.PIPE, text=True)
        cleanup.callback(server.terminate)
        report_check(server.stdout.readline().startswith("listening on"), "the server starts")
        with lossd.Client(address, token=token) as client:
            loss = client.evaluate(SCORES, LABELS, loss="svm", gradient=True).loss
        report_check(isclose(loss, 15.8 / 3), f"a call from the host returns the expected loss, {loss:.4f}")
        report_check(requires_token(address), "a call without the token is rejected")
        health_command = container.image_config["Healthcheck"]["Test"][1:]
        report_check(run_in_container(*health_command) == "SERVING", "the health check passes")
        report_check(run_in_container("id", "-u") != "0", "the server does not run as root")
        cached_kernels = run_in_container("find", "/var/cache/lossd", "-name", "*.nbc")
        report_check(cached_kernels, "compiled kernels are cached in the volume")
        report_check(run_in_container("find", "/run/lossd", "-type", "s"), "the shared-memory socket exists")
        # Docker forwards SIGTERM, but Buildah would kill the server, so signal the last descendant.
        launcher = psutil.Process(server.pid)
        processes = [launcher, *launcher.children(recursive=True)]
        processes[-1].terminate()
        report_check(server.wait(60) == 0, "the server exits with status 0 on SIGTERM")


def is_docker_running() -> bool:
    if not shutil.which("docker"):
        return False
    return subprocess.run(["docker", "info"], capture_output=True).returncode == 0


def main() -> None:
    if is_docker_running():
        build_container = build_with_docker
    elif shutil.which("buildah"):
        build_container = build_with_buildah
    else:
        raise SystemExit("docker-check requires a running Docker engine, or buildah and debootstrap")
    with socket.create_server(("127.0.0.1", 0)) as port_probe:
        port = port_probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="lossd-check-") as directory_name:
        directory, token = Path(directory_name), secrets.token_urlsafe()
        (directory / "tokens").write_text(token)
        (directory / "tokens").chmod(0o644)
        with build_container(directory, os.environ.get("BASE"), port) as container:
            check_container(container, f"127.0.0.1:{port}", token)


if __name__ == "__main__":
    main()
