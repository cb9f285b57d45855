import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def sass(tmp_path_factory):
    folders = [str(Path(folder, "nvidia/cu13/bin")) for folder in sys.path] + os.get_exec_path()
    program = shutil.which("nvdisasm", path=os.pathsep.join(folders))
    if not program:
        pytest.skip("needs nvdisasm, from the [test] extra")
    path = tmp_path_factory.mktemp("sass") / "kernel.cubin"

    def disassemble(cubin):
        path.write_bytes(cubin)
        return subprocess.check_output([program, "-c", path], text=True)

    return disassemble
