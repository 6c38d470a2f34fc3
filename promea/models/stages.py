"""Find a backbone's stages, which are numbered as a ResNet's: stage 1 ends at stride 4, stage 2 at 8."""

from typing import NamedTuple

from torch import nn

from promea.errors import PromeaError


class Stage(NamedTuple):
    module_path: str
    num_channels: int


def find_stage(backbone: nn.Module, number: int) -> Stage:
    stride = 2 << min(max(number, 0), 16)
    ends = [each for each in getattr(backbone, "feature_info", ()) if each["reduction"] == stride]
    if not ends or not ends[-1]["module"]:
        raise PromeaError(
            f"this method works on stage {number} of a convolutional backbone, and "
            f"{type(backbone).__name__} has none: choose another --backbone, such as a ResNet"
        )
    return Stage(ends[-1]["module"], ends[-1]["num_chs"])
