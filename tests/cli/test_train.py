import shutil

import promea
from tests.support import TINY_SETTINGS, read_weights, to_cli_arguments


def test_train_matches_python_api_and_flags_override_config(run_cli, shapes, prepared_settings, tmp_path):
    shutil.copy(prepared_settings["prepared_styles"], tmp_path / "relative.safetensors")
    (tmp_path / "run.toml").write_bytes(
        b'\xef\xbb\xbfseed = 5\r\nlearning-rate = 0.01\r\nprepared_styles = "relative.safetensors"\r\n'
        b"[options]\r\nalpha = 0.1\r\nbeta = 0.2\r\n"
    )
    extra_arguments = [
        "--config",
        tmp_path / "run.toml",
        "--method=promea",
        "--seed=0",
        "--set",
        "beta=1",
        "mixing=cosine",
    ]
    status, output, _ = run_cli(
        "train", shapes, "--out", tmp_path / "cli", *to_cli_arguments(TINY_SETTINGS), *extra_arguments
    )
    assert (status, output) == (0, "")
    options = {"alpha": 0.1, "beta": 1, "mixing": "cosine"}
    promea.train(shapes, tmp_path / "api", **prepared_settings, learning_rate=0.01, options=options)
    assert read_weights(tmp_path / "cli") == read_weights(tmp_path / "api")


def test_train_rejects_option_of_other_method(run_cli, shapes, tmp_path):
    arguments = [*to_cli_arguments(TINY_SETTINGS), "--set", "alpha=0.1"]
    status, _, errors = run_cli("train", shapes, "--out", tmp_path / "run", *arguments)
    assert status == 1
    assert "'promea-plus'" in errors and "--method promea" in errors
