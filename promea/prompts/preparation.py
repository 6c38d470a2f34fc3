"""Build the styles of a source domain: select the names, initialize the prompts, estimate the Jacobian."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from promea.config.option_types import ValidatedOptions
from promea.config.settings import SourceConfig, TrainConfig
from promea.data.class_names import format_prompt_names
from promea.data.source_domain import SourceImages
from promea.errors import require
from promea.models.aligner import AlignmentSpace
from promea.prompts.clip import Clip
from promea.prompts.context import PromptContext
from promea.prompts.jacobian import estimate_jacobian
from promea.prompts.style_names import generate_style_names, infer_source_style_name
from promea.prompts.styles import LearnedStyles, Styles, create_random_styles, load_styles
from promea.utils.progress import log

MAX_STYLE_COUNT = 64


@dataclass(frozen=True, kw_only=True)
class PromptOptions(ValidatedOptions):
    """The `--set` options of `promea styles`, which `promea` and `promea-plus` extend."""

    reading: AlignmentSpace = "image"
    """Whether a prompt gives the amplitude of the "image" or of its pooled "feature"."""
    prompts: Literal["text", "random"] = "text"
    """"random" is a control: fixed vectors from the seed replace the prompts' embeddings."""
    style_count: Annotated[int, Meta(ge=1, le=MAX_STYLE_COUNT)] = 8
    """The number of style words to generate."""
    shared_context: str = "an image styled"
    """The initial words of the context that all styles share."""
    domain_context: str = "as a"
    """The initial words of each style's own context."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("shared_context", "domain_context"):
            require(getattr(self, name).strip(), f"{name} must contain a word, not {getattr(self, name)!r}")


def select_style_names(source: SourceImages, config: SourceConfig, count: int, clip: Clip) -> Sequence[str]:
    """Return `config.styles`, or else `count` names from the language model."""
    names, source_style = (
        config.styles,
        config.source_word or infer_source_style_name(source.largest_domain_name),
    )
    require(len(names) <= MAX_STYLE_COUNT, f"styles has {len(names)} names; the maximum is {MAX_STYLE_COUNT}")
    return names or generate_style_names(source_style, count, config.language_model, clip)


def prepare_styles(
    source: SourceImages,
    config: SourceConfig,
    options: PromptOptions,
    clip: Clip,
    uses_classes: bool = True,
    jacobian_image_count: int | None = None,
) -> Styles:
    """Load `config.prepared_styles`, or compute styles with `clip`."""
    if isinstance(config, TrainConfig) and config.prepared_styles:
        return load_prepared_styles(config.prepared_styles, source.classes, options)
    source_style, device = (
        config.source_word or infer_source_style_name(source.largest_domain_name),
        clip.hardware.device,
    )
    names = select_style_names(source, config, options.style_count, clip)
    if options.prompts == "text":
        log.info("Styles for the source style %r: %s", source_style, ", ".join(names))
    # If only the domain prompts are used, class names need not be words.
    classes = format_prompt_names(source.classes) if uses_classes else ["thing"]
    context = PromptContext(
        clip.text_encoder, source_style, names, classes, options.shared_context, options.domain_context
    )
    jacobian = (
        estimate_jacobian(source, clip, jacobian_image_count).to(device)
        if options.reading == "image"
        else None
    )
    if options.prompts == "random":
        return create_random_styles(context, jacobian, config.seed if isinstance(config, TrainConfig) else 0)
    return LearnedStyles(names, context, jacobian)


def load_prepared_styles(path: Path, classes: Sequence[str], options: PromptOptions) -> Styles:
    message = "prompts=random cannot change prepared_styles: pass it to `promea styles`, not to training"
    require(options.prompts == "text", message)
    return load_styles(path, classes, options.reading)
