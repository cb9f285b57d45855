"""The process that runs the self-test's cases. It reads them from stdin, and answers each with a line of JSON."""

import json
import os
import pickle
import sys

from jitgemm.errors import DriverError, Error
from jitgemm.gpu import driver
from jitgemm.selftest.check import fault_in


def main() -> None:
    # Whatever else prints, a kernel included, goes to stderr and cannot be taken for an answer.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    device, cases = pickle.load(sys.stdin.buffer)
    with driver.on_device(device):
        for case in cases:
            try:
                fault = fault_in(case, device)
                answer = ("wrong", fault) if fault else ("right", "")
            except DriverError as error:  # the context may be lost, so the parent starts a new process
                answer = ("crashed", str(error))
            except Error as error:
                answer = ("error", str(error))
            print(json.dumps(answer), file=answers, flush=True)
            if answer[0] == "crashed":
                os._exit(1)  # a lost context cannot even be popped


if __name__ == "__main__":
    main()
