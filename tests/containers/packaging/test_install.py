"""vknode as a user installs it, away from this checkout."""

import shutil
import sys

from tests.support.agents import ROOT
from tests.support.docs import block, transcript
from tests.support.engines import required, run


def wheel(directory):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", directory, ROOT)
    return next(directory.glob("vknode-*.whl")).as_uri()


def git_url(directory):
    """A repository with the working tree as it is, committed or not."""
    git = [required("git", "git"), f"--git-dir={directory}/vknode.git"]
    run(*git, "init", "--bare")
    git += [f"--work-tree={ROOT}", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "commit", "--no-gpg-sign", "--message=Snapshot")
    return f"git+file://localhost{directory}/vknode.git"


def test_the_readmes_job_runs_once_installed_from_a_wheel_or_a_git_url(tmp_path, monkeypatch):
    job, output = transcript("README.md", "Run real commands")
    sources, programs = [wheel(tmp_path), git_url(tmp_path)], tmp_path / "venv/bin"
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    # With nothing cached, the control plane can come only by way of the extra.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    run(sys.executable, "-m", "venv", programs.parent)
    shutil.copy(ROOT / "docs/examples/jobs.py", tmp_path)
    (tmp_path / "test_jobs.py").write_text(block("docs/providers.md", "Test it", "python"))
    for source in sources:
        wanted = f"vknode[local] @ {source}", "pytest"
        run(programs / "pip", "install", "--constraint", ROOT / "constraints.txt", *wanted)
        assert run("sh", "-c", f"PATH={programs}:$PATH {job}").split() == output.split(), source
        assert " 1 passed" in run(programs / "pytest", "-rs", "-k", "test_a_new_instance_adopts")
        run(programs / "pip", "uninstall", "--yes", "vknode")
    shutil.rmtree(tmp_path / "cache")  # pytest keeps its directories, and this one is large
