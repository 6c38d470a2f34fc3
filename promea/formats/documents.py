"""Read and write versioned documents. Only the newest format is written; older ones are migrated on read."""

import json
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from promea.errors import PromeaError, get_first_line
from promea.formats.migrations import MIGRATIONS
from promea.utils.storage import write_json


class Schema(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A section of a document."""


class Document(Schema, frozen=True):
    """The top level of a stored file, whose key `format` holds the version."""

    KIND: ClassVar[str]
    """The key of its migrations in `MIGRATIONS`."""
    FORMAT: ClassVar[int]

    def to_dict(self, *leaf_types: type) -> dict[str, Any]:
        """Return the stored form. Instances of `leaf_types` are kept as they are."""
        return {"format": self.FORMAT, **msgspec.to_builtins(self, builtin_types=leaf_types)}


def parse_document[D: Document](schema: type[D], content: Any, path: Path) -> D:
    """Migrate `content` in place to `schema.FORMAT` and validate it. `path` is for error messages."""
    try:
        version = content.pop("format")
        if version > schema.FORMAT:
            raise PromeaError(
                f"{str(path)!r} has format {version}, and this promea reads up to format {schema.FORMAT}: "
                "upgrade promea"
            )
        for old_version in range(version, schema.FORMAT):
            MIGRATIONS[schema.KIND][old_version](content)
        return msgspec.convert(content, schema)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        reason = f"missing key {error}" if isinstance(error, KeyError) else get_first_line(error)
        raise PromeaError(f"{str(path)!r} is corrupt: {reason}") from error


def read_document[D: Document](schema: type[D], path: Path) -> D:
    try:
        # Unlike msgspec's decoder, this one accepts the escaped surrogates of undecodable file names.
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise PromeaError(f"{str(path)!r} is corrupt: {get_first_line(error)}") from error
    return parse_document(schema, content, path)


def write_document(document: Document, path: Path) -> None:
    write_json(path, document.to_dict())
