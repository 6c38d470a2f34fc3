"""Range-constrained types for method options, and the base class that enforces them."""

from typing import Annotated, get_type_hints

import msgspec
from msgspec import Meta

from promea.errors import PromeaError

Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
PositiveInt = Annotated[int, Meta(gt=0)]
NonNegativeInt = Annotated[int, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
PositiveFraction = Annotated[float, Meta(gt=0, le=1)]
FractionBelowOne = Annotated[float, Meta(ge=0, lt=1)]
EarlyStage = Annotated[int, Meta(ge=1, le=3)]


class ValidatedOptions:
    """Base of an options dataclass. Raises `PromeaError` if a field is outside its annotated range."""

    def __post_init__(self) -> None:
        for name, annotation in get_type_hints(type(self), include_extras=True).items():
            try:
                msgspec.convert(getattr(self, name), annotation)
            except msgspec.ValidationError as error:
                raise PromeaError(f"invalid option {name}={getattr(self, name)!r}: {error}") from None
