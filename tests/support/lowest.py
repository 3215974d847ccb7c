"""Prints setup.cfg's lower bounds as exact versions, for .ci/lowest: conda's, or pip's."""

import configparser
import re
import sys
from pathlib import Path

EXTRAS = ("torch", "lightning")
"""The others need a later Python, or a GPU."""
FROM_CONDA = {"python": "python={}", "torch": "pytorch=={}=cpu_generic*", "mpi4py": "mpi4py=={}"}
"""PyPI's torch brings gigabytes of CUDA, and its old mpi4py must be compiled."""


def lower_bounds():
    config = configparser.ConfigParser()
    config.read(Path(__file__).parents[2] / "setup.cfg", encoding="utf-8")
    options, extras = config["options"], config["options.extras_require"]
    texts = [f"python{options['python_requires']}", options["install_requires"]]
    lines = " ".join([*texts, *(extras[name] for name in EXTRAS)]).split()
    bounds = {}
    for line in lines:
        assert (match := re.match(r"([\w-]+)>=([\d.]+)", line)), f"{line} has no lower bound"
        assert bounds.setdefault(match[1], match[2]) == match[2], f"{match[1]} has two"
    return bounds


if __name__ == "__main__":
    for name, version in lower_bounds().items():
        if (name in FROM_CONDA) == (sys.argv[1] == "conda"):
            print(FROM_CONDA.get(name, name + "=={}").format(version))
