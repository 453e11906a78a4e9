"""The pages' templates. Whatever is put into one is escaped, so users' text stays text."""

from collections.abc import Callable

import jinja2


def template(name: str, **filters: Callable) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ddqn.pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(filters)
    return environment.get_template(name)
