"""Migrations of old formats. Each updates a document in place, from one format to the next."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from promea.utils.storage import hash_path

Content = dict[str, Any]


def migrate_model_3(manifest: Content) -> None:
    if "manifest_sha256" in manifest:
        raise ValueError("'manifest_sha256' is not a key of formats 1 to 3")
    manifest["manifest_sha256"] = None
    manifest["model"]["bit_depth"] = 16
    manifest.setdefault("additions", {"normalised_stage": None, "neck_width": None})
    if manifest["aligner"] is not None:
        manifest["aligner"].setdefault("evenness", None)


def migrate_run_1(run: Content) -> None:
    settings, data = run["settings"], run["data"]
    is_promea = settings["method"] == "promea"
    if is_promea:
        settings["options"].setdefault("prompts", "text")
    if settings["method"] == "promea-plus":
        # The defaults of later options. They have no effect, since a resumed run keeps its empty `overrides`.
        settings["options"] |= {"check_augmentation": True, "cached_views": None, "cached_images": None}
        settings["options"] |= dict.fromkeys(
            ["turns", "zoom", "stain", "tone", "blur", "grain", "specks", "vignette"], 1.0
        )
        settings["options"]["instruments"] = 0.0
    # These two directories were recorded by path.
    for name in ("clip", "language_model"):
        if Path(settings[name]).is_dir():
            settings[name] = hash_path(Path(settings[name]))
    # `bit_depth` was added together with revision 2 of promea. Until then, 16-bit samples had 16 bits.
    run["revision"] = 2 if is_promea and "bit_depth" in data else 1
    data.setdefault("bit_depth", 16)
    settings["resize"], run["recipe"]["resize"] = "auto", "stretch"
    run["machine"].setdefault("processes", 1)
    run |= {"id": None, "resolved_options": {}, "overrides": {}}


def migrate_checkpoint_1(checkpoint: Content) -> None:
    main_rank = {key: checkpoint.pop(key) for key in ("tensors", "random")}
    checkpoint["rank_states"] = rank_states = [main_rank, *checkpoint.pop("followers", [])]
    checkpoint.setdefault("grad_scaler", {})
    tensors = main_rank["tensors"]
    contexts = tensors.get("method.styles.context.specific")
    # In revision 1 of promea, the last row of the domain contexts was the source prompt's.
    if contexts is not None and len(contexts) > len(tensors["method.styles.style_codes"]):
        suffixes = ("styles.context.specific", "momentum.prompts.1")
        for state in (*(rank["tensors"] for rank in rank_states), checkpoint["progress"]["selected_state"]):
            state.update({key: state[key][:-1] for key in state if key.endswith(suffixes)})


def migrate_result_1(result: Content) -> None:
    training = result["training"]
    precisions = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
    result["revision"] = 1
    result["precision"] = precisions[training["hardware"].split()[-1]] if training else None
    # Format 1 scored copies of the training images too. Zero-shot CLIP has no training images.
    for domains in result["modes"].values():
        for scores in domains.values():
            scores.setdefault("excluded_duplicates", None if training else 0)


MIGRATIONS: dict[str, dict[int, Callable[[Content], None]]] = {
    # Model formats 2 and 3 only added keys, whose defaults `migrate_model_3` fills in.
    "model": {1: lambda _: None, 2: lambda _: None, 3: migrate_model_3},
    "run": {1: migrate_run_1},
    "checkpoint": {1: migrate_checkpoint_1},
    "result": {1: migrate_result_1},
}
"""By `Document.KIND`, and by the format that the migration reads."""
