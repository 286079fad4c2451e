"""Render web pages that need no other file and run no script."""

import base64
import io
from typing import Any

import jinja2
from matplotlib import rc_context
from matplotlib.figure import Figure


def render(template: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("rlpipe.analysis", "templates")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template(template).render(values)


def embedded(picture: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"


def embedded_figure(figure: Figure) -> str:
    with rc_context({"svg.hashsalt": "rlpipe"}):
        figure.savefig(picture := io.BytesIO(), format="svg", metadata={"Date": None})
    return embedded(picture.getvalue(), "svg+xml")
