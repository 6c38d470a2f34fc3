"""Render galleries of captioned images as one self-contained HTML page without scripts."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

import jinja2
from PIL import Image

from promea.data.loading.batch_decoding import decode_batch
from promea.utils.text import format_single_line

THUMBNAIL_SIZE = 192
MAX_TEXT_LENGTH = 1000
TEMPLATE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2024; background: #fff; overflow-wrap: anywhere; }
body { max-width: 86rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; }
h2 { font-size: 1.15rem; margin: 2rem 0 0; }
section { display: flex; flex-wrap: wrap; gap: 1rem; }
figure { width: {{ size }}px; margin: 0; font-size: 0.875rem; }
p, small { color: #50565c; }
small { display: block; }
.summary { color: inherit; font-size: 1.05rem; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
tr:first-child { font-weight: 600; border-bottom: 1px solid #c8ccd0; }
td + td { padding-left: 2rem; text-align: right; }
</style>
</head>
<body>
<h1>{{ title }}</h1>
{% for sentence in summary %}
<p class="summary">{{ sentence }}</p>
{% endfor %}
{% if table %}
<table>
{% for row in table %}
<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</table>
{% endif %}
{% for gallery, thumbnails in galleries %}
<h2>{{ gallery.title }}</h2>
<p>{{ gallery.note }}</p>
<section>
{% for path, caption in gallery.items %}
<figure><img alt="" src="data:image/jpeg;base64,{{ thumbnails[loop.index0] | safe }}">
<figcaption>{{ caption }}<small>{{ path }}</small></figcaption></figure>
{% endfor %}
</section>
{% endfor %}
</body>
</html>
"""


class Gallery(NamedTuple):
    title: str
    note: str
    items: Sequence[tuple[str, str]]
    """The path and the caption of each image."""
    bit_depth: int


def render_gallery_page(
    title: str, galleries: Sequence[Gallery], summary: Sequence[str] = (), table: Sequence[Sequence[str]] = ()
) -> str:
    """The first row of `table` is its header."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, finalize=_sanitize_value)
    contents = [(gallery, _encode_thumbnails(gallery)) for gallery in galleries]
    return environment.from_string(TEMPLATE).render(
        title=title, galleries=contents, summary=summary, table=table, size=THUMBNAIL_SIZE
    )


def _encode_thumbnails(gallery: Gallery) -> list[str]:
    paths, thumbnails = [path for path, _ in gallery.items], []
    for pixels in decode_batch(paths, THUMBNAIL_SIZE, gallery.bit_depth, "pad").pixels.numpy():
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=85)
        thumbnails.append(base64.b64encode(buffer.getvalue()).decode())
    return thumbnails


def _sanitize_value(value: object) -> object:
    # `safe` returns a subclass of str.
    return format_single_line(value, MAX_TEXT_LENGTH) if type(value) is str else value
