"""Choose the weights that become the saved model, from source validation alone."""

from operator import attrgetter

from promea.formats.run import ValidationRecord
from promea.methods.base import Task


def should_select(
    validation: ValidationRecord, best: ValidationRecord | None, task: Task, total_steps: int, is_warmup: bool
) -> bool:
    """Return whether `validation` replaces `best`. The last step is always a candidate, and wins a tie."""
    is_candidate = validation.step == total_steps or (
        not is_warmup and validation.step >= task.recipe.select_after * total_steps
    )
    get_score = attrgetter("validation_class_mean" if task.settings.balanced else "validation_accuracy")
    return is_candidate and (best is None or get_score(validation) >= get_score(best))
