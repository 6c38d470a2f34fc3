"""The file names of an in-memory image in each resize mode. `--help` imports this, so it needs no Pillow."""

# A dataset adapter stores a resized non-square image as two files with these suffixes, one for each mode.
STRETCHED_SUFFIX, PADDED_SUFFIX = "-promea-stretched", "-promea-padded"


def get_padded_path(path: str) -> str | None:
    """Return the path of the padded variant if `path` is an image that a dataset adapter has stretched."""
    return path.removesuffix(STRETCHED_SUFFIX) + PADDED_SUFFIX if path.endswith(STRETCHED_SUFFIX) else None
