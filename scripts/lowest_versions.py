"""Print pip constraints that hold each of rlpipe's dependencies to the lowest version that it declares."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [each for name, own in project["optional-dependencies"].items() if name != "dev" for each in own]
for requirement in dict.fromkeys(project["dependencies"] + extras):
    if bound := re.match(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)", requirement):
        print(f"{bound[1]}=={bound[2]}")
