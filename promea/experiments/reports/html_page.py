"""Render a report as one self-contained HTML page without scripts."""

import base64
from collections.abc import Mapping, Sequence

import jinja2

from promea.experiments.reports.document import Chapter, escape_unprintable

TEMPLATE = """\
{% macro render_row(section, cells, tag) %}
<tr>{% for cell in cells %}
<{{ tag }}{% if loop.index0 in section.text_columns %} class="text"{% endif %}>{{ cell }}</{{ tag }}>
{%- endfor %}
</tr>{% endmacro %}
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ chapters[0].title }}</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2024; background: #fff; }
body { max-width: 86rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; margin-top: 2.5rem; overflow-wrap: anywhere; }
h2 { font-size: 1.15rem; margin-top: 2.2rem; }
nav a { margin-right: 1rem; color: #1f5fa8; }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-size: 0.875rem; font-variant-numeric: tabular-nums; }
th, td { padding: 0.25rem 0.6rem; text-align: right; white-space: nowrap; }
.text { text-align: left; }
td.text:last-child { white-space: normal; min-width: 8rem; }
th { border-bottom: 2px solid #1c2024; }
th.span { text-align: center; border-bottom-width: 1px; }
th.gap { border: none; }
tbody tr:nth-child(even) { background: #f3f5f7; }
p { max-width: 60rem; margin: 0.4rem 0; color: #50565c; font-size: 0.875rem; }
img { width: 27rem; max-width: 100%; margin-top: 1rem; }
</style>
</head>
<body>
{% for chapter in chapters %}
<h1>{{ chapter.title }}</h1>
<nav>
{% for section in chapter.sections %}
<a href="#s-{{ chapter.get_table_name(section) }}">{{ section.title }}</a>
{% endfor %}
</nav>
{% for section in chapter.sections %}
<h2 id="s-{{ chapter.get_table_name(section) }}">{{ section.title }}</h2>
<div class="table"><table>
<thead>
{% if section.spans %}
<tr>{% for title, count in section.spans %}
<th colspan="{{ count }}" class="{{ 'span' if title else 'gap' }}">{{ title }}</th>
{%- endfor %}
</tr>
{% endif %}
{{ render_row(section, section.header, "th") }}
</thead>
<tbody>
{% for cells in section.rows %}
{{ render_row(section, cells, "td") }}
{% endfor %}
</tbody>
</table></div>
{% for note in section.notes %}
<p>{{ note }}</p>
{% endfor %}
{% for name, _ in chapter.iterate_figures(section) %}
<img alt="{{ section.title }}" src="data:image/svg+xml;base64,{{ images[name + '.svg'] }}">
{% endfor %}
{% endfor %}
{% endfor %}
</body>
</html>
"""


def render_html(chapters: Sequence[Chapter], figure_files: Mapping[str, bytes]) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, finalize=_escape_value)
    images = {name: base64.b64encode(content).decode() for name, content in figure_files.items()}
    return environment.from_string(TEMPLATE).render(chapters=chapters, images=images)


def _escape_value(value: object) -> object:
    # The macro returns a subclass of str, which is markup already.
    return escape_unprintable(value) if type(value) is str and not value.isprintable() else value
