"""The package works when pip installs it away from the checkout."""

import shutil
import sys
import venv

import pytest

from tests.host.packaging.bundles import PROJECT, clean_environment, copy_project, succeed


@pytest.fixture
def project(tmp_path):
    source = copy_project(tmp_path / "source")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(PROJECT / name, source)
    return source


def wheel(project):
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", project / "dist", project)
    return next(project.glob("dist/*.whl"))


def git_url(project):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message=test"]):
        succeed("git", *command, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("source_of", [wheel, git_url])
def test_selftest_passes(source_of, project, machine, loop_folder):
    prefix = machine.root / "venv"
    venv.create(prefix)
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python"]
    succeed(*pip, "install", "--no-compile", source_of(project))
    shutil.rmtree(project)

    environment = clean_environment(FLEXDRIVER_CONFIG=machine.config)
    assert "passed" in succeed(prefix / "bin/flexdriver", "selftest", env=environment, cwd="/")
    assert "selftest" in succeed(prefix / "bin/kubectl-flexdriver", "--help", cwd="/")
