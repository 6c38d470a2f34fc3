"""Measure how the time and peak memory of `data check`, `train` and `predict` grow with the image count.

Training has a fixed number of steps, so only reading, checking and validation grow.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench import results, synthetic_data
from bench.machine import describe_machine, describe_run, get_result_path
from bench.processes import format_flags, run_python
from promea.config.settings import RuntimeConfig
from promea.runtime.device import create_device_context

FILE_IMAGE_SIZE = 64


def measure_commands(
    image_count: int, options: argparse.Namespace, scratch: Path
) -> Iterator[tuple[str, float, float]]:
    """Yield each command's case key, seconds and peak memory in GB, starting from an empty cache."""
    data, run, csv_path = scratch / "photo", scratch / "run", scratch / "predictions.csv"
    synthetic_data.write_domain(data, image_count, FILE_IMAGE_SIZE, ".jpg")
    runtime = format_flags(device=options.device, memory_gb=options.memory_gb)
    model = {"image_size": options.image_size, "backbone": options.backbone}
    style_settings: dict[str, object] = {"styles": synthetic_data.STYLES}
    if options.no_models:
        styles = scratch / "styles.safetensors"
        synthetic_data.create_random_styles(synthetic_data.STYLES, synthetic_data.CLASSES).save(
            styles, synthetic_data.CLASSES, "image"
        )
        style_settings = {"prepared_styles": styles}
    training = model | {"steps": options.steps}
    weights = "random" if options.no_models else options.weights
    train_flags = format_flags(out=run, method="promea", weights=weights, **training, **style_settings)
    train_parameters = training | {"prompts": "fixed" if options.no_models else "learned"}
    predict_flags = format_flags(alignment="gate", out=csv_path)
    commands = {
        results.format_case_key("data check", {}): ["data", "check", data, "--json"],
        results.format_case_key("train", train_parameters): ["train", data, *train_flags, *runtime],
        results.format_case_key("predict", model): ["predict", run, data, *predict_flags, *runtime],
    }
    for key, arguments in commands.items():
        start_time = time.perf_counter()
        result = run_python("-m", "promea", *arguments, cache=scratch / "cache")
        yield key, time.perf_counter() - start_time, result.peak_gb
    if (row_count := len(csv_path.read_bytes().splitlines()) - 1) != image_count:
        raise RuntimeError(f"predict wrote {row_count:,} rows, expected {image_count:,}")


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.scale", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000], help="images per dataset")
    parser.add_argument("--image-size", type=int, default=224, help="the network's input size")
    parser.add_argument("--backbone", default="resnet18.tv_in1k", help="a timm name")
    parser.add_argument("--weights", default="pretrained", help="pretrained, random or a file")
    parser.add_argument("--steps", type=int, default=10, help="training steps")
    parser.add_argument("--memory-gb", type=float, default=4, help="passed to train and predict")
    parser.add_argument("--no-models", action="store_true", help="random weights and styles; no CLIP")
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N")
    parser.add_argument("--results", type=Path, help="the file to merge into, if not this machine's")
    options = parser.parse_args()
    machine = describe_machine(create_device_context(RuntimeConfig(device=options.device)).device)
    run, path = describe_run(parser.prog, sys.argv[1:]), options.results or get_result_path(machine)

    entries: dict[str, results.Record] = {}
    for image_count in sorted(options.counts):
        with tempfile.TemporaryDirectory() as scratch:
            for key, seconds, peak_gb in measure_commands(image_count, options, Path(scratch)):
                print(f"{image_count:>9,} images  {seconds:7.1f} s  {peak_gb:5.2f} GB  {key}", flush=True)
                empty_entry = {"images": [], "seconds": [], "peak_gb": [], "memory_gb": options.memory_gb}
                entry = entries.setdefault(key, empty_entry)
                for name, value in {"images": image_count, "seconds": seconds, "peak_gb": peak_gb}.items():
                    entry[name].append(round(value, 2))
                results.merge_results(path, machine, run, "scale", entries)


if __name__ == "__main__":
    main()
