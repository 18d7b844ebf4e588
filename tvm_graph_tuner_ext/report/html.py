"""The templates. Whatever goes into one is escaped."""

from functools import cache
from typing import Any

import jinja2

from .. import __version__


def render(template: str, whole_page: bool, **values: Any) -> str:
    """A page, or the part of one that a notebook shows."""
    page = _environment().get_template(template)
    text = page.render(whole_page=whole_page, version=__version__, **values)
    return text.encode(errors="replace").decode()  # a name may hold half a surrogate pair


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
