"""Puts the optional C kernel into the wheel. Without a compiler the wheel is pure Python."""

import runpy
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "gptmap/compiled"


class KernelHook(BuildHookInterface):
    def initialize(self, version, build_data):
        library = runpy.run_path(str(Path(self.root, PACKAGE, "build.py")))["compile_kernel"]()
        if library and version != "editable":  # an editable install finds it where it was built
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["force_include"][str(library)] = f"{PACKAGE}/{library.name}"
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")  # ctypes loads it into any Python
