"""The package as a stranger installs it, away from the checkout."""

import sys

import pytest

from tests import tiny
from tests.helpers import ROOT, command, hub_snapshot


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slowest)])
def test_the_installed_package_runs_the_demo(tmp_path, source):
    package, site = f"git+{ROOT.as_uri()}", tmp_path / "site"
    if source == "wheel":
        built = command("pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        assert built.returncode == 0, built.stderr
        (package,) = tmp_path.glob("*.whl")
    installed = command("pip", "install", "--no-deps", "--target", site, package)
    assert installed.returncode == 0, installed.stderr
    licences = {file.name for file in site.glob("*.dist-info/licenses/*")}
    assert licences == {"LICENSE", "LICENSE-THIRD-PARTY", "NOTICE"}
    tiny.save(
        hub_snapshot(tmp_path / "hub", "HuggingFaceTB/SmolLM2-135M-Instruct", "main", "a" * 40)
    )
    env = {"PYTHONPATH": str(site), "FARM_STORE": str(tmp_path / "store")}
    env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}

    def printed(*arguments):
        result = command(sys.executable, *arguments, env=env, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert printed("-c", "import farm; print(farm.__file__)").startswith(str(site))
    assert "mean-diff" in printed(site / "bin/farm", "run")
    assert "400" in printed(site / "bin/farm", "sql", "SELECT samples FROM studies")
    printed(site / "bin/farm", "report")
    assert "Truth" in (tmp_path / "farm-report.html").read_text()


def test_the_shell_completes_commands():
    env = {"_FARM_COMPLETE": "complete_bash", "COMP_WORDS": "farm pr", "COMP_CWORD": "1"}
    assert command("farm", env=env).stdout.split() == ["probe"]
