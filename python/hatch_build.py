"""Builds the command and the libraries with cargo, and puts them into the wheel.

STACKLOOM_BUILD_PROFILE names the cargo profile (default: release). STACKLOOM_BUILD_GLIBC, such as
2.28, makes a manylinux wheel that needs no later glibc, by linking with zig.
CARGO_BUILD_TARGET=x86_64-pc-windows-gnu makes a Windows wheel on Linux.
"""

from __future__ import annotations

import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOR_WINDOWS = os.environ.get("CARGO_BUILD_TARGET") == "x86_64-pc-windows-gnu"
SYSTEM = "win-amd64" if FOR_WINDOWS else sysconfig.get_platform()

# Each library's package, and its place in the wheel.
LIBRARIES = {
    "stackloom-pyprovider": "stackloom/_provider" + (".pyd" if SYSTEM.startswith("win") else ".so"),
    "stackloom-python": "stackloom/_native" + (".pyd" if SYSTEM.startswith("win") else ".abi3.so"),
}
if SYSTEM.startswith("linux"):
    LIBRARIES["stackloom-hooks"] = "stackloom/_hooks/libstackloom_hooks.so"
    LIBRARIES["stackloom-heap"] = "stackloom/_hooks/libstackloom_heap.so"


class CargoHook(BuildHookInterface):  # type: ignore[type-arg]
    def dependencies(self) -> list[str]:
        """pip builds in isolation, where packages that the user has installed are hidden."""
        return ["cargo-zigbuild", "ziglang"] if os.environ.get("STACKLOOM_BUILD_GLIBC") else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError("there is no editable install; run python/develop.sh instead")
        if not shutil.which("cargo"):
            raise RuntimeError("building stackloom needs Rust 1.94 or later: see https://rustup.rs")
        self.glibc = os.environ.get("STACKLOOM_BUILD_GLIBC")
        libraries = dict(LIBRARIES)
        is_free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")
        if is_free_threaded:
            del libraries["stackloom-python"]

        built = self.cargo("build", *(f"--package={name}" for name in ["stackloom", *libraries]))
        files, abi = build_data["force_include"], "cp39-abi3"
        if is_free_threaded:
            abi = "cp{0}{1}-cp{0}{1}t".format(*sys.version_info)
            library = self.build_free_threaded(beside=Path(built["stackloom-pyprovider"]))
            files[library] = "stackloom/_native" + sysconfig.get_config_var("EXT_SUFFIX")
        files.update({built[name]: place for name, place in libraries.items()})
        build_data["shared_scripts"][built["stackloom"]] = Path(built["stackloom"]).name
        system = SYSTEM
        if self.glibc:
            system = f"manylinux_{self.glibc}_{platform.machine()}"
        elif system.startswith("macosx"):
            # The interpreter may be a universal build, but cargo's is for this machine alone.
            system = f"macosx_11_0_{platform.machine()}"
        build_data["tag"] = f"{abi}-{system.replace('-', '_').replace('.', '_')}"
        build_data["pure_python"] = False

    def build_free_threaded(self, beside: Path) -> str:
        """As python/develop.sh does, so that it can lie beside the other build."""
        template = Path(self.root, "python", "free-threaded.cfg").read_text()
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder, "pyo3.cfg")
            config.write_text(template.replace("3.14", sysconfig.get_python_version()))
            flags = ["--package=stackloom-python", "--features=pyo3/extension-module"]
            rustc = ["--", "-Cextra-filename=-t"]
            self.cargo("rustc", *flags, *rustc, PYO3_CONFIG_FILE=str(config))
        # Cargo does not know the library under its new name.
        return str(beside.parent / "deps" / beside.name.replace("pyprovider", "native-t"))

    def cargo(self, action: str, *arguments: str, **variables: str) -> dict[str, str]:
        """Returns each package's executable or library."""
        profile = os.environ.get("STACKLOOM_BUILD_PROFILE", "release")
        command = ["cargo", action]
        if self.glibc:
            target = f"{platform.machine()}-unknown-linux-gnu.{self.glibc}"
            command = ["cargo-zigbuild", action, f"--target={target}"]
        command += ["--locked", f"--profile={profile}", "--message-format=json-render-diagnostics"]
        environment = {**os.environ, "CARGO_ZIGBUILD_PYTHON_PATH": sys.executable, **variables}
        output = subprocess.check_output([*command, *arguments], cwd=self.root, env=environment)
        built = {}
        for message in map(json.loads, output.splitlines()):
            if message["reason"] == "compiler-artifact":
                # The id ends in `#NAME@VERSION`.
                package = message["package_id"].rpartition("#")[2].partition("@")[0]
                if message["target"]["kind"] in (["bin"], ["cdylib"]) and message["filenames"]:
                    built[package] = message["executable"] or message["filenames"][0]
        return built
