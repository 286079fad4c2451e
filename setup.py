"""Packaging. It is here, not in pyproject.toml, because `configs/` is mapped into the package."""

from setuptools import find_packages, setup

setup(
    packages=[
        *find_packages(include=["rlpipe*"]),
        "rlpipe.configs",
        "rlpipe.configs.algo",
        "rlpipe.configs.hydra.launcher",
    ],
    package_dir={"rlpipe.configs": "configs"},
    package_data={"": ["*.yaml", "*.tsv", "*.npz", "templates/*.jinja", "*.cpp", "py.typed"]},
)
