"""Disassembles a cubin with nvdisasm."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from jitgemm.errors import CompileError

_WHEEL_FOLDER = "nvidia/cu13/bin"


def disassemble(cubin: bytes) -> str:
    folders = [*(os.path.join(folder, _WHEEL_FOLDER) for folder in sys.path), *os.get_exec_path()]
    program = shutil.which("nvdisasm", path=os.pathsep.join(folders))
    if program is None:
        raise CompileError("SASS needs nvdisasm; run `pip install nvidia-cuda-nvdisasm`, or put one on PATH")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        result = subprocess.run([program, "--print-code", path], capture_output=True, text=True, check=False)
    if result.returncode:
        raise CompileError(
            f"{program} could not read the kernel ({result.stderr.strip()}); if it is older than NVRTC, run "
            "`pip install --upgrade nvidia-cuda-nvdisasm`",
            result.stderr,
        )
    return result.stdout
