"""Builds the wheel as a release would be built, and installs it apart from the checkout."""

import shutil
import subprocess
import sys

from support import launcher


def install(folder):
    """Fills it with the examples, and `site` in it with the wheel, which comes from the sdist."""
    source, litter = folder / "source", shutil.ignore_patterns("__pycache__")
    for name in ("hpcshard", "slurm"):
        shutil.copytree(launcher.ROOT / name, source / name, ignore=litter, symlinks=True)
    shutil.copytree(launcher.EXAMPLES, folder / "examples", ignore=litter)
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(launcher.ROOT / name, source)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source]
    subprocess.run(build, check=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    (wheel,) = folder.glob("hpcshard-*.whl")
    subprocess.run([*pip, "install", *offline, "--target", folder / "site", wheel], check=True)
    shutil.rmtree(source)
    return folder
