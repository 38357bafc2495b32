"""Fills in the HTML templates, with every value escaped."""

import jinja2


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("farm.report", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["shown"] = _shown
    return environment.get_template(template).render(**values)


def _shown(value: object) -> object:
    return "–" if value is None else f"{value:.2f}" if isinstance(value, float) else value
