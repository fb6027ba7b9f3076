"""Builds the op library and the Grappler hook. Failing that, the package installs without them.

TF_MKL_STRICT_BUILD=1 makes warnings, and a failed build, errors. CXX and CXXFLAGS are honoured.
"""

import os
import platform
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata, util
from pathlib import Path
from typing import ClassVar

from setuptools import Command, Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

KERNELS = Path("tf_mkl_passes/kernels")
SIMD, NARROW = KERNELS / "simd/kernels.cc", KERNELS / "simd/narrow.cc"
IMPORTS, LOADING = KERNELS / "ops/imports.cc", KERNELS / "ops/loading.cc"
LIBRARY_LAYERS = ("runtime", "compute", "onednn", "tf_private", "ops", "program")
ONEDNN = "onednn-cpu-gomp"
# By their names in runtime/cpu.h.
INSTRUCTION_SETS = {
    "kSse": [],
    "kAvx2": ["-mavx2", "-mfma"],
    "kAvx512": ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mfma"],
}
STRICT = os.environ.get("TF_MKL_STRICT_BUILD") == "1"
FAILURE_NOTE = "build_failure.txt"


def installed_file(distribution: str, name: str) -> Path:
    return next(Path(f.locate()) for f in metadata.files(distribution) or () if f.name == name)


def compiler(*arguments: object) -> None:
    command = [
        *shlex.split(os.environ.get("CXX", "g++")),
        *"-std=c++17 -O2 -fPIC -pthread -fvisibility=hidden -ffp-contract=fast".split(),
        *["-Wall", "-Wextra", *(["-Werror"] if STRICT else []), f"-I{KERNELS}"],
        *shlex.split(os.environ.get("CXXFLAGS", "")),
    ]
    subprocess.run([*command, *map(str, arguments)], check=True)


def sources(*layers: str) -> list[Path]:
    return [source for layer in layers for source in sorted((KERNELS / layer).glob("*.cc"))]


def compile_objects(
    files: list[Path], elements: list[str], flags: list[str], scratch: Path
) -> list[Path]:
    """The vector loops for each instruction set and element type, and then the files."""
    units = [
        (SIMD, [f"-DMKL_ISA={isa}", f"-DMKL_ELEMENT={element}", *isa_flags])
        for isa, isa_flags in INSTRUCTION_SETS.items()
        for element in elements
    ]
    units += [(NARROW, [f"-DMKL_ISA={isa}", *each]) for isa, each in INSTRUCTION_SETS.items()]
    units += [(source, flags) for source in files]
    objects = [scratch / f"{index}.o" for index in range(len(units))]
    scratch.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda u, o: compiler(*u[1], "-c", u[0], "-o", o), units, objects))
    return objects


def symbols(*arguments: object) -> list[str]:
    command = ["nm", "--portability", *map(str, arguments)]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    return sorted({line.split()[0] for line in lines if line and not line.endswith(":")})


def patchelf(*arguments: object) -> None:
    subprocess.run([installed_file("patchelf", "patchelf"), *map(str, arguments)], check=True)


def link(inputs: list[object], output: Path, exports: str, scratch: Path) -> None:
    """`exports` is a version script. The library's threads outlive a dlclose, so it stays."""
    script = scratch / f"{output.stem}.exports"
    script.write_text(exports, encoding="utf-8")
    options = f"-Wl,--version-script={script},-z,defs,-z,nodelete,--as-needed"
    compiler("-shared", options, *inputs, "-o", output, "-ldl")
    patchelf("--remove-rpath", output)  # some compilers add their own folder


def carry_onednn(folder: Path, scratch: Path) -> None:
    """A copy that needs no libgomp, and shares no name with another oneDNN (onednn/loading.cc)."""
    copy, placeholder = folder / "libtf_mkl_onednn.so", folder / "libtf_mkl_openmp.so"
    exports = "GOMP_1.0 { global: GOMP_*; local: *; }; OMP_1.0 { global: omp_*; };"
    inputs = [*sources("onednn/placeholder"), f"-Wl,-soname,{placeholder.name}"]
    link(inputs, placeholder, exports, scratch)

    shutil.copy(installed_file(ONEDNN, "libdnnl.so.3"), copy)
    own = [name for name in symbols("--dynamic", "--defined-only", copy) if "dnnl" in name]
    renames = scratch / "onednn.renames"
    renames.write_text("".join(f"{name} tf_mkl_{name}\n" for name in own), encoding="utf-8")
    patchelf("--rename-dynamic-symbols", renames, copy)
    patchelf("--replace-needed", "libgomp.so.1", placeholder.name, copy)
    patchelf("--set-soname", copy.name, copy)
    patchelf("--set-rpath", "$ORIGIN", copy)

    terms = [installed_file(ONEDNN, name) for name in ("LICENSE", "THIRD-PARTY-PROGRAMS")]
    notice = (
        f"{copy.name} is oneDNN, from Intel's package {ONEDNN} {metadata.version(ONEDNN)}.\n"
        "Its name, its symbols' names and its link to libgomp were changed. Its terms follow.\n"
    )
    (folder / "NOTICE").write_bytes(b"\n".join([notice.encode(), *map(Path.read_bytes, terms)]))


def compile_libraries(output: Path, hook: Path, scratch: Path) -> None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise OSError("it needs Linux on x86-64")
    spec = util.find_spec("tensorflow")
    if spec is None or spec.origin is None:
        raise OSError("TensorFlow's headers were not installed")
    tensorflow = Path(spec.origin).parent
    onednn_include = installed_file("onednn-devel-cpu-gomp", "dnnl.hpp").parent
    includes = [f"-isystem{tensorflow / 'include'}", f"-isystem{onednn_include}"]
    files = [f for f in sources(*LIBRARY_LAYERS) if f not in (IMPORTS, LOADING)]
    objects = compile_objects([*files, LOADING], ["float"], includes, scratch)
    link([*includes, *sources("hook")], hook, "{ global: TF_*; tf_mkl_*; local: *; };", scratch)
    preload, exports = output.with_name("libtf_mkl_preload.so"), "global: __libc_start_main;"
    link([*includes, *sources("preload")], preload, f"{{ {exports} local: *; }};", scratch)
    carry_onednn(output.parent, scratch)
    called = [name for name in symbols("-u", *objects) if name.startswith(("TF_", "dnnl_"))]
    imports = "-DMKL_IMPORTS=" + " ".join(f"MKL_IMPORT({name})" for name in called)
    link([imports, IMPORTS, *objects], output, "{ local: *; };", scratch)


class BuildOpLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        output, hook = (Path(self.get_ext_fullpath(each.name)) for each in self.extensions)
        output.parent.mkdir(parents=True, exist_ok=True)
        for stale in (*output.parent.iterdir(), hook, hook.with_name(FAILURE_NOTE)):
            stale.unlink(missing_ok=True)
        try:
            compile_libraries(output, hook, Path(self.build_temp))
        except (OSError, ImportError, subprocess.CalledProcessError) as error:
            if STRICT:
                raise
            failed = isinstance(error, subprocess.CalledProcessError)
            reason = "the compiler failed; `pip install -v` shows why" if failed else str(error)
            hook.with_name(FAILURE_NOTE).write_text(reason, encoding="utf-8")
            self.warn(f"the op library was not built: {reason}")


class BuildComputeTest(Command):
    description = "build the program that tests and times the kernels without TensorFlow"
    user_options: ClassVar = [("output=", "o", "the program's path")]

    def initialize_options(self) -> None:
        self.output = "build/compute/test"

    def finalize_options(self) -> None:
        pass

    def run(self) -> None:
        files = [*sorted(Path("tests/compute").glob("*.cc")), *sources("runtime", "compute")]
        scratch = Path(self.output).with_suffix(".objects")
        objects = compile_objects(files, ["float", "double"], ["-DMKL_WITH_DOUBLE"], scratch)
        compiler(*objects, "-o", self.output)


class AnyPythonWheel(bdist_wheel):
    """The op library does not use Python's C API."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(f"tf_mkl_passes.kernels.{name}", [], optional=True)
        for name in ("lib.libtf_mkl_ops", "libtf_mkl_hook")
    ],
    cmdclass={
        "build_ext": BuildOpLibrary,
        "build_compute_test": BuildComputeTest,
        "bdist_wheel": AnyPythonWheel,
    },
)
