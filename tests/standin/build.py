"""Building the stand-in's libraries, and the environment of a process that runs on them."""

import os
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
WHEELS = HERE.parent.parent / "build" / "torch-npu"  # `make test` unpacks them there, a folder a version
RUNNING = WHEELS / os.environ.get("STANDIN_TORCH_NPU", "2.13.0")  # a version, or the full path of a folder
# Where these are absent torch_npu uses the plain calls, which runtime.c has.
_OPTIONAL = re.compile(r"aclGetViewShape|aclrtMemcpy.*(Batch|Condition)|NpuFormatCast")
_OBJECTS = ("Tensor", "Scalar", "IntArray", "FloatArray", "BoolArray", "TensorList", "ScalarList", "AclOpExecutor")


def _compile(library, source, *more):
    command = [
        os.environ.get("CC", "gcc"),
        "-shared",
        "-fPIC",
        "-pthread",
        "-o",
        library,
        "-x",
        "c",
        "-",
        "-x",
        "none",
        *more,
    ]
    subprocess.run(command, input=source, text=True, check=True)


def build(folder):
    """Returns the variables to add to a process's environment."""
    package = RUNNING / "torch_npu"
    binaries = [*package.glob("lib/*.so*"), *package.glob("*.so")]
    undefined = subprocess.run(["nm", "-Du", *binaries], capture_output=True, text=True, check=True).stdout
    linked = set(re.findall(r" ((?:acl|rt[A-Z]|Hccl|Msprof|_ZNK?2ge)\w*)", undefined))
    looked_up = re.findall(rb"\0((?:acl|Hccl)\w+)(?=\0)", (package / "lib" / "libtorch_npu.so").read_bytes())
    named = {name for name in map(bytes.decode, looked_up) if not _OPTIONAL.search(name)}

    named.add("aclmdlRIDestroy")  # on Arm, a name so short is in the code and not among the strings
    calls = linked | {name for name in named if re.match("acl(rt|mdl|sys|Get|Set|op|Init|Fin)", name)}
    calls |= {name for name in named if re.match("Hccl(GetRootInfo$|CommInitRootInfo|CommDestroy|All|GetComm)", name)}
    idle = "".join(f"__attribute__((weak)) long {name}(void) {{ return 0; }}\n" for name in calls)
    _compile(folder / "libascendcl.so", idle, HERE / "runtime.c", "-Wall", "-Werror")
    on_top = (f"-L{folder}", "-Wl,--no-as-needed", "-lascendcl")
    ops = {name.removesuffix("GetWorkspaceSize") for name in named if name.startswith("aclnn")}
    kernels = [f"int {op}{part}(void) {{ return 0; }}" for op in ops for part in ("", "GetWorkspaceSize")]
    objects = [f'void* aclCreate{x}(void) {{ return ""; }} int aclDestroy{x}(void) {{ return 0; }}' for x in _OBJECTS]
    _compile(folder / "libopapi.so", "\n".join(kernels + objects), *on_top)
    (folder / "libnnopbase.so").symlink_to("libopapi.so")
    for name in ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel"):
        _compile(folder / f"lib{name}.so", "", *on_top)
    return {
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join(map(str, (HERE / "site", RUNNING, HERE.parent.parent))),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "OMP_NUM_THREADS": "1",
    }
