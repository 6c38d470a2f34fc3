"""The options of promea-plus, and the resolution of their defaults from the backbone and the source."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from promea.config.option_types import Fraction, NonNegative, NonNegativeInt, PositiveInt
from promea.config.settings import Alignment, TrainConfig, parse_config
from promea.data.augmentation import Augmentation
from promea.errors import require
from promea.methods.plus.instrument_views import InstrumentEffects
from promea.methods.plus.stylizations import STYLIZATIONS
from promea.models.fine_tuning import MAX_GRAD_NORM, BackboneProperties
from promea.prompts.preparation import PromptOptions
from promea.prompts.text_embeddings import PHOTO_PREFIX

MAX_DISTILLATION_WEIGHT = 6.0
DEFAULT_WISE_FT_ALPHA = 0.35
DEFAULT_DEBIASING_WEIGHT = 2.0
CLIP_FROZEN_FRACTION = 0.7
# Redrawing lines as lines changes little, so line drawings get more of the stylizations that fill them.
DRAWING_FACTORS = {"strokes": 0.5, "outlines": 0.5, "flat": 2, "inked": 0.2, "filled": 2.7, "convolved": 1.5}
# Only training on live views reads these options.
LIVE_VIEW_OPTIONS = ("noise", "renderings", *STYLIZATIONS, "clearing", "wobble", "rotation", "instruments")
REGULARIZERS = ("anchor", "pull", "doodles")
MIN_CACHED_FREEZE = 0.25

Strength = Annotated[float, Meta(ge=0, le=3)]


@dataclass(frozen=True, kw_only=True)
class PlusOptions(PromptOptions):
    """The `--set` options of promea-plus. None selects a value from the backbone and the source."""

    styles: NonNegative = 0.2
    """The fraction of a batch that gets a prompt's amplitude. With 0, the model has no styles to align to."""
    strength: NonNegative = 0.7
    """Scales the styles' coordinates. ProMEA's full strength leaves many views unreadable."""
    noise: NonNegative = 0.4
    """The standard deviation that is added to those coordinates."""
    renderings: NonNegative = 0.55
    """The fraction of a batch that is stylized. The next seven options are weights that divide it."""
    strokes: NonNegative = 2
    """Pen strokes on the dark side of the strongest edges."""
    outlines: NonNegative = 2
    """Lines of one width along the large contours."""
    flat: NonNegative = 2
    """Five even colors with dark lines."""
    inked: NonNegative = 6
    """Clip art: smooth regions inside clean outlines."""
    filled: NonNegative = 3
    """The foreground textured and lit, before a cluttered background."""
    convolved: NonNegative = 2
    """One random convolution, applied up to three times."""
    inverted: NonNegative = 1
    """The negative."""
    clearing: Fraction = 0.65
    """The probability that one of the first five stylizations removes the background."""
    wobble: Annotated[float, Meta(ge=0, le=0.1)] = 0.02
    """The distortion of stylized views, as a fraction of the image size."""
    rotation: Annotated[float, Meta(ge=0, le=180)] = 14
    """The largest angle of restyled views, in degrees."""
    smoothing: Fraction = 0.1
    """The label smoothing of restyled views."""
    anchor: NonNegative | None = None
    """The weight of feature distillation. By default 6, falling to 0 with the fraction of the source on a
    uniform background, in which a network pretrained on photographs sees too little. 0 for a custom module,
    like `pull` and `doodles`."""
    head: Literal["text", "means", "random"] = "text"
    """How the head is initialized."""
    template: str = PHOTO_PREFIX
    """The text before each class name."""
    use_clip: bool | None = None
    """Whether the head starts from text. By default true, unless styles are prepared."""
    pull: Fraction | None = None
    """The saved weights are interpolated this far toward the pretrained ones (WiSE-FT). By default 0.35."""
    frozen: Fraction | None = None
    """The fraction of the blocks that do not learn on live views. By default 0, or 0.7 for CLIP."""
    doodles: NonNegative | None = None
    """The weight of content-free images in debiasing the head. By default 2, or 0 for CLIP."""
    check_augmentation: bool = True
    """Omit the transforms that erase the source's classes."""
    instruments: Fraction = 0.0
    """The fraction of a batch of live views that imitates another instrument. The next eight options are the
    strengths of its effects, also in cached views."""
    turns: Fraction = 1.0
    """Rotation by any angle."""
    zoom: Strength = 1.0
    """Scaling by up to 1.4 either way."""
    stain: Strength = 1.0
    """Mixing of the optical densities, and channel gains."""
    tone: Strength = 1.0
    """Gamma."""
    blur: Strength = 1.0
    """A Gaussian of up to 1.5% of the image size."""
    grain: Strength = 1.0
    """Multiplicative noise, from fine to coarse."""
    specks: Strength = 1.0
    """Dark debris and mottling."""
    vignette: Strength = 1.0
    """Dark corners, from a lens's falloff to a field stop's edge."""
    cached_views: NonNegativeInt | None = None
    """The views per image of a transformer's feature cache. By default 3; 0 trains on live views."""
    cached_images: PositiveInt | None = None
    """The size of the class-balanced sample that is cached. For n images by default 25 sqrt(n), or 12 sqrt(n)
    under quick, at least 256, and 8 times as many on a GPU."""

    @property
    def restyles(self) -> bool:
        return bool(self.styles or self.renderings or self.instruments)

    def __post_init__(self) -> None:
        super().__post_init__()
        total, has_weights = (
            self.styles + self.renderings + self.instruments,
            any(getattr(self, name) for name in STYLIZATIONS),
        )
        require(
            total <= 1,
            f"the batch fractions styles + instruments + renderings must be at most 1, not {total:g}",
        )
        require(has_weights, f"{', '.join(STYLIZATIONS)} are all 0: set renderings=0 to disable them")
        require(self.reading == "image", f"promea-plus requires reading='image', not {self.reading!r}")


@dataclass(frozen=True, kw_only=True)
class ResolvedOptions:
    """The values that training uses. The first five fields have the names of their options."""

    anchor: float
    """The weight of the feature distillation loss."""
    pull: float
    """The weight of the initial state in the interpolated network (WiSE-FT)."""
    doodles: float
    """The weight of the content-free images in head debiasing."""
    frozen: float
    """The fraction of the backbone's blocks that are frozen."""
    head: str
    max_grad_norm: float | None
    alignment: Alignment
    debiased_styles: tuple[str, ...]
    stylization_weights: dict[str, float]
    augmentation: Augmentation
    preserves_colors: bool
    effects: InstrumentEffects


def resolve_options(
    options: PlusOptions,
    config: TrainConfig,
    backbone: BackboneProperties,
    uniform_fraction: float,
    drawing_fraction: float,
) -> ResolvedOptions:
    """A pure function of its arguments. The two fractions are those of `compute_source_statistics`."""
    is_pretrained, is_clip = backbone.is_pretrained, backbone.is_clip
    restyles = options.restyles
    # Pretrained features are a poor target for line drawings and, except for CLIP's, for clip art.
    anchor = (
        MAX_DISTILLATION_WEIGHT * is_pretrained * (1 - (drawing_fraction if is_clip else uniform_fraction))
    )
    # CLIP was pretrained on all styles, so it needs neither debiasing nor alignment.
    doodles = DEFAULT_DEBIASING_WEIGHT * (is_pretrained and restyles and not is_clip)
    # A base augmentation that the user disables would destroy class information, so no view may apply it.
    augmentation = parse_config(Augmentation, config.augmentation, "augmentation setting")
    preserves_colors = _preserves_colors(augmentation)
    # The head's response to the source's own style is learned from the labels, and is not a bias.
    is_clip_art = uniform_fraction - drawing_fraction > 0.5
    return ResolvedOptions(
        anchor=(anchor if options.anchor is None else options.anchor) if restyles else 0.0,
        pull=DEFAULT_WISE_FT_ALPHA * is_pretrained if options.pull is None else options.pull,
        doodles=doodles if options.doodles is None else options.doodles,
        frozen=CLIP_FROZEN_FRACTION * (is_clip and config.freeze is None)
        if options.frozen is None
        else options.frozen,
        head="random" if config.weights == "random" else options.head,
        max_grad_norm=None if backbone.has_batch_norm else MAX_GRAD_NORM,
        # Alignment replaces an image's colors.
        alignment="selective" if options.styles and not preserves_colors and not is_clip else "off",
        debiased_styles=("brushwork",) if is_clip_art else ("clip_art", "brushwork"),
        stylization_weights={
            name: getattr(options, name) * (1 + drawing_fraction * (DRAWING_FACTORS.get(name, 1) - 1))
            for name in STYLIZATIONS
        },
        augmentation=augmentation,
        preserves_colors=preserves_colors,
        effects=resolve_effects(options, augmentation),
    )


def resolve_effects(options: PlusOptions, augmentation: Augmentation) -> InstrumentEffects:
    """What the base augmentation omits tells the classes apart, so no instrument view may change it."""
    effects = InstrumentEffects(*(getattr(options, name) for name in InstrumentEffects._fields))
    allows_crops = augmentation.min_area < 1
    return effects._replace(
        turns=effects.turns * (augmentation.flip > 0 and allows_crops),
        zoom=effects.zoom * allows_crops,
        stain=effects.stain * (not _preserves_colors(augmentation)),
        tone=effects.tone * (augmentation.jitter > 0),
    )


def list_live_view_settings(settings: TrainConfig, options: PlusOptions) -> list[str]:
    """Return the names of the changed settings that presume a given backbone, SGD, or live views."""
    names = [*LIVE_VIEW_OPTIONS, *REGULARIZERS, "frozen"]
    is_changed = {name: getattr(options, name) != getattr(PlusOptions, name) for name in names}
    is_changed |= {
        "styles": options.styles not in (0, PlusOptions.styles),
        "head": options.head == "random",
        "cached_views": options.cached_views == 0,
        "weights": settings.weights != "pretrained",
        "optimizer": settings.optimizer == "sgd",
        "freeze": settings.freeze is not None and settings.freeze < MIN_CACHED_FREEZE,
        "learning_rate": settings.optimizer != "adamw" and settings.learning_rate is not None,
        "weight_decay": settings.optimizer != "adamw" and settings.weight_decay is not None,
    }
    return [name for name in is_changed if is_changed[name]]


def _preserves_colors(augmentation: Augmentation) -> bool:
    return 0 in (augmentation.jitter, augmentation.hue, augmentation.grey)
