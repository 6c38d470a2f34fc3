"""Training recipes: image size, length and optimizer. A view is one image's forward and backward pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

DEFAULT_BACKBONE = "resnet18.tv_in1k"
AUTO_BACKBONE = "auto"
# "auto" runs CLIP at its own size under every recipe.
CLIP_IMAGE_SIZE = 224
ADAMW_LEARNING_RATE = 1e-4
ADAMW_WEIGHT_DECAY = 0.05
MIN_VIEWS = 1_600
# The one-cycle schedule rises linearly for this fraction of the steps.
RAMP_FRACTION = 0.2
# The fields of `Recipe` that a setting of the same name overrides.
RECIPE_OVERRIDES = ("image_size", "backbone", "batch_size", "learning_rate", "weight_decay")
Schedule = Literal["one-cycle", "constant", "step"]
ResizeMode = Literal["stretch", "pad"]


@dataclass(frozen=True)
class Recipe:
    """Without `epochs`, every method gets the same `views`, `batch_size` per step.

    With `epochs`, every method gets the same images, `batch_size` per step.
    """

    image_size: int
    backbone: str = DEFAULT_BACKBONE
    views: int = 0
    epochs: int = 0
    batch_size: int = 32
    learning_rate: float = 0.004
    weight_decay: float = 5e-4
    nesterov: bool = True
    schedule: Schedule = "one-cycle"
    warm_up: float = 1 / 3
    """The fraction of the steps in the warm-up phase, for methods that have one."""
    select_after: float = 0.85
    """Epochs that end before this fraction of the steps are never selected."""
    match_paper: bool = False
    """Match each method's paper exactly, without the approximations of the faster recipes."""
    resize: ResizeMode = "stretch"
    optimizer: Literal["sgd", "adamw"] = "sgd"
    freeze: float = 0.0
    """The fraction of the backbone's blocks that do not learn."""
    head_init: Literal["random", "probe"] = "random"
    min_validation_steps: int = 20
    """A small dataset is validated every few epochs, at least this many steps apart."""
    explicit_defaults: tuple[str, ...] = ()
    """The settings that were given with the value above, where the backbone would otherwise change it."""

    def get_images_per_step(self, views_per_image: float) -> int:
        return self.batch_size if self.epochs else max(2, round(self.batch_size / views_per_image))

    def get_total_steps(self, image_count: int, views_per_image: float) -> int:
        images_per_step = self.get_images_per_step(views_per_image)
        if self.epochs:
            return math.ceil(self.epochs * image_count / images_per_step)
        return max(1, int(self.views / (images_per_step * views_per_image)))

    def get_learning_rate_factor(self, step: int, total_steps: int) -> float:
        """Return the fraction of the peak learning rate at `step`, which is 0-based."""
        progress = (step + 0.5) / total_steps
        if self.schedule == "constant":
            return 1.0
        if self.schedule == "step":
            return 1.0 if progress < 0.8 else 0.1
        if progress < RAMP_FRACTION:
            return progress / RAMP_FRACTION
        return (1 + math.cos(math.pi * (progress - RAMP_FRACTION) / (1 - RAMP_FRACTION))) / 2


def create_quick_recipe(image_count: int) -> Recipe:
    return Recipe(image_size=128, views=max(MIN_VIEWS, min(20 * image_count, 9_600)))


def create_standard_recipe(image_count: int) -> Recipe:
    views = min(40 * image_count, max(int(500 * math.sqrt(image_count)), 3 * image_count))
    return Recipe(image_size=224, views=max(MIN_VIEWS, views))


def create_paper_recipe(image_count: int) -> Recipe:
    return _create_published_recipe(
        "resnet18.tv_in1k", epochs=75, warmup_epochs=25, weight_decay=5e-4, schedule="constant"
    )


def create_paper_officehome_recipe(image_count: int) -> Recipe:
    return _create_published_recipe(
        "resnet50.tv_in1k", epochs=50, warmup_epochs=10, weight_decay=5e-5, schedule="step"
    )


def _create_published_recipe(
    backbone: str, epochs: int, warmup_epochs: int, weight_decay: float, schedule: Schedule
) -> Recipe:
    return Recipe(
        image_size=224,
        backbone=backbone,
        epochs=epochs,
        batch_size=16,
        learning_rate=1e-3,
        weight_decay=weight_decay,
        nesterov=False,
        schedule=schedule,
        warm_up=warmup_epochs / epochs,
        select_after=warmup_epochs / epochs,
        match_paper=True,
    )


RecipeName = Literal["quick", "standard", "paper", "paper-officehome"]
RECIPES: dict[RecipeName, Callable[[int], Recipe]] = {
    "quick": create_quick_recipe,
    "standard": create_standard_recipe,
    "paper": create_paper_recipe,
    "paper-officehome": create_paper_officehome_recipe,
}
