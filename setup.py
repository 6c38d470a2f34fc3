"""Builds promea._C with CMake. PROMEA_CUDA=0 omits the CUDA kernel, and PROMEA_CUDA=1 requires it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def find_nvcc() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return os.environ.get("CUDACXX") or shutil.which("nvcc") or shutil.which(toolkit / "bin" / "nvcc")


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        cuda_setting, nvcc = os.environ.get("PROMEA_CUDA"), find_nvcc()
        if cuda_setting == "0":
            unavailable_reason = "it was built with PROMEA_CUDA=0"
        elif nvcc is None and cuda_setting != "1":
            unavailable_reason = "no nvcc was found at install time"
        else:
            try:
                return self.run_cmake(extension, "cuda", f"-DCMAKE_CUDA_COMPILER={nvcc or 'nvcc'}")
            except subprocess.CalledProcessError:
                if cuda_setting == "1":
                    raise
                unavailable_reason = (
                    "nvcc failed at install time (reinstall with PROMEA_CUDA=1 to see its error)"
                )
                self.warn("nvcc failed, so promea is built without its CUDA kernel")
        self.run_cmake(extension, "cpu", f"-DPROMEA_CUDA_UNAVAILABLE_REASON={unavailable_reason}")

    def run_cmake(self, extension: Extension, variant: str, option: str) -> None:
        # The interpreter's directory is searched first, because its environment need not be activated.
        search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        cmake, build_directory = (
            shutil.which("cmake", path=search_path) or "cmake",
            Path(self.build_temp, variant),
        )
        settings = ["-DCMAKE_BUILD_TYPE=Release", f"-DPython_EXECUTABLE={sys.executable}", option]
        subprocess.run([cmake, "-S", Path(__file__).parent, "-B", build_directory, *settings], check=True)
        job_count = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(min(os.cpu_count() or 1, 8)))
        subprocess.run([cmake, "--build", build_directory, "--parallel", job_count], check=True)
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(build_directory / target.name, target)


setup(ext_modules=[Extension("promea._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
