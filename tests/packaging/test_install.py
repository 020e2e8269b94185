"""The `lossd` and `lossd-client` distributions work in new virtual environments."""

import json
import shutil
import site
import subprocess
import sys
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import scipy.io

from tests.optional import require_program
from tests.servers import build_environment

ROOT = Path(__file__).parents[2]
LATEST_PYTHON = "python3.15"
SCORES = [[3.2, 5.1, -1.7], [1.3, 4.9, 2.0], [2.2, 2.5, -3.1]]
EXPECTED_SVM_TOTAL = pytest.approx(15.8)
PRINT_SVM_TOTAL = f"print(client.evaluate({SCORES}, [0, 1, 2], loss='svm').total)"

pytestmark = pytest.mark.slow


@dataclass
class VirtualEnvironment:
    directory: Path

    @classmethod
    def create(cls, directory, python=sys.executable):
        subprocess.run([python, "-m", "venv", "--without-pip", directory], check=True)
        return cls(directory)

    @property
    def site_packages(self):
        (path,) = self.directory.glob("lib/python*/site-packages")
        return path

    def run_program(self, name, *arguments):
        return subprocess.check_output(
            [self.directory / "bin" / name, *arguments], text=True, env=build_environment()
        )

    def run_pip(self, *arguments):
        command = [sys.executable, "-m", "pip", "--quiet", "--python", self.directory, *arguments]
        subprocess.run(command, check=True)


@pytest.fixture(autouse=True)
def isolate_from_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """The path of each distribution's wheel, by distribution name."""
    directory = tmp_path_factory.mktemp("wheels")
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", directory]
    subprocess.run([*command, ROOT, ROOT / "client"], check=True)
    return {path.name.split("-")[0].replace("_", "-"): path for path in directory.iterdir()}


@pytest.fixture
def venv_directory(tmp_path):
    """Deleted after the test, because a full installation takes hundreds of megabytes."""
    yield tmp_path / "venv"
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)


def assert_full_installation_works(venv):
    assert (venv.site_packages / "lossd/py.typed").is_file()
    assert (venv.site_packages / "lossd_server/py.typed").is_file()
    proto_paths = [path.relative_to(ROOT) for path in ROOT.glob("protos/**/*.proto")]
    assert proto_paths
    assert all((venv.site_packages / "lossd_server" / path).is_file() for path in proto_paths)

    def run_lossd(command_line):
        return json.loads(venv.run_program("lossd", *command_line.split(), "--json"))

    scipy.io.savemat("scores.mat", {"x": np.array(SCORES)})
    Path("labels.csv").write_text("label\n0\n1\n2\n")
    arguments = "scores.mat labels.csv --convention python --loss svm"
    assert run_lossd(f"eval {arguments}")["total"] == EXPECTED_SVM_TOTAL
    assert run_lossd(f"fit {arguments} --out head.safetensors")["error"] == 0
    command = [venv.directory / "bin/lossd", "serve", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=build_environment()) as server:
        try:
            address = server.stdout.readline().removeprefix("listening on ")
            assert run_lossd(f"eval {arguments} --server {address}")["total"] == EXPECTED_SVM_TOTAL
        finally:
            server.terminate()
    assert server.returncode == 0


def test_wheel_works_on_latest_python(wheels, venv_directory):
    venv = VirtualEnvironment.create(venv_directory, require_program(LATEST_PYTHON))
    venv.run_pip("install", "--no-compile", "--only-binary=:all:", wheels["lossd"])
    assert_full_installation_works(venv)


def test_git_url_installs_client_and_server(venv_directory):
    venv = VirtualEnvironment.create(venv_directory)
    venv.run_pip("install", "--no-compile", f"git+{ROOT.as_uri()}")
    assert_full_installation_works(venv)


def test_client_distribution_works_with_four_dependencies(wheels, venv_directory, server):
    venv = VirtualEnvironment.create(venv_directory)
    venv.run_pip("install", "--no-compile", wheels["lossd-client"])
    installed_names = {path.name.split("-")[0] for path in venv.site_packages.glob("*.dist-info")}
    # grpcio depends on typing_extensions.
    assert installed_names == {
        "lossd_client",
        "grpcio",
        "protobuf",
        "numpy",
        "ml_dtypes",
        "typing_extensions",
    }

    script = f"""
import lossd

with lossd.Client({server.address!r}) as client:
    {PRINT_SVM_TOTAL}
    head = client.fit({SCORES}, [0, 1, 2]).head
    print(client.evaluate({SCORES}, [0, 1, 2], head=head, loss="classerror").loss)
"""
    total, error_rate = map(float, venv.run_program("python", "-c", script).split())
    assert total == EXPECTED_SVM_TOTAL
    assert error_rate == 0


@pytest.mark.parametrize("removed_name", ["lossd", "lossd-client"])
@pytest.mark.parametrize("install_order", [*permutations(["lossd", "lossd-client"])], ids=" then ".join)
def test_distributions_install_and_uninstall_independently(
    wheels, venv_directory, server, install_order, removed_name
):
    venv = VirtualEnvironment.create(venv_directory)
    for name in install_order:
        venv.run_pip("install", "--no-deps", "--no-index", wheels[name])

    def assert_client_works(expected_directory):
        # Third-party dependencies come from the test environment, after the new one in sys.path.
        script = f"""
import sys
sys.path += {site.getsitepackages()}
import lossd

print(lossd.__path__[0])
with lossd.Client({server.address!r}) as client:
    {PRINT_SVM_TOTAL}
"""
        package_directory, total = venv.run_program("python", "-c", script).splitlines()
        assert Path(package_directory).samefile(venv.site_packages / expected_directory)
        assert float(total) == EXPECTED_SVM_TOTAL

    assert_client_works("lossd")
    venv.run_pip("uninstall", "--yes", removed_name)
    has_server = removed_name != "lossd"
    assert_client_works("lossd" if has_server else "_lossd_client/lossd")
    assert (venv.directory / "bin/lossd").exists() == has_server
    assert (venv.site_packages / "lossd_server/__init__.py").exists() == has_server
