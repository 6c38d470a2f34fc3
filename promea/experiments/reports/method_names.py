"""The published names of the methods. `references.bib` has their papers."""

from promea.experiments.sweeps.studies import PLUS_METHOD, ZERO_SHOT_METHOD

PUBLISHED_NAMES = {
    "erm": "ERM",
    "ada": "ADA",
    "augmix": "AugMix",
    "padain": "pAdaIN",
    "sagnet": "SagNet",
    "mixstyle": "MixStyle",
    "l2d": "L2D",
    "fact": "FACT",
    "acvc": "ACVC",
    "pro-randconv": "Pro-RandConv",
    "mad": "MAD",
    "cada": "CADA",
    "unifreqsdg": "UniFreqSDG",
    "stydesty": "StyDeSty",
    "promea": "ProMEA",
    PLUS_METHOD: "ProMEA+",
    ZERO_SHOT_METHOD: "Zero-shot CLIP",
}
APPROXIMATION_MARK = "†"


def get_citation_key(method: str) -> str | None:
    return f"promea:{method}" if method in PUBLISHED_NAMES and method != PLUS_METHOD else None
