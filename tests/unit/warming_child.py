"""`jitgemm warm` in a process of its own, with a slow fake compiler that notes each compile in a file.

Arguments: that file, seconds per compile, the number of ranks to fork, and the command's flags.
"""

import os
import sys
import time

from jitgemm.cli import main
from jitgemm.jit.build import Build
from jitgemm.jit.nvrtc import Compiled


def compile_slowly(build):
    start = time.monotonic()
    time.sleep(float(seconds))
    with open(notes, "a") as file:
        file.write(f"{build.key} {start} {time.monotonic()}\n")
    return Compiled(b"cubin", "13.0")


if __name__ == "__main__":
    notes, seconds, ranks, *flags = sys.argv[1:]
    Build.compile = compile_slowly
    command = ["warm", "--target", "h100", "--jobs", "1", "--json", *flags]
    if ranks == "1":
        sys.exit(main(command))
    main([*command, "--dry-run"])  # plans once for all, so that the ranks start together
    for _ in range(int(ranks)):
        if os.fork() == 0:
            os._exit(main(command))
    sys.exit(max(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(int(ranks))))
