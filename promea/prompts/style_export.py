"""Write the styles of a source domain to a file, for training on a machine without CLIP."""

from pathlib import Path

from promea.config.settings import RuntimeConfig, StyleConfig, parse_config
from promea.data.class_names import format_prompt_names
from promea.data.source_domain import find_source, open_source
from promea.prompts.clip import Clip
from promea.prompts.preparation import PromptOptions, prepare_styles
from promea.prompts.styles import PRODUCER
from promea.runtime.device import create_device_context
from promea.utils.outputs import check_output


def export_styles(data: str | Path, output_path: Path, config: StyleConfig, runtime: RuntimeConfig) -> None:
    check_output(output_path, PRODUCER)
    options = parse_config(PromptOptions, config.options, "option of the prompts")
    clip = Clip(config.clip, config.clip_weights, create_device_context(runtime))
    files = find_source(data, config)
    format_prompt_names(files.classes)  # rejects unusable class names before any image is decoded
    with clip.hardware.use_device():
        source = open_source(files, config.image_size, config.skip_bad_files, runtime, clip.hardware)
        prepare_styles(source, config, options, clip).save(output_path, files.classes, options.reading)
