"""Runs nvcc, keeps ptxas' report in a log, and looks in it for what makes a kernel slow.

ptxas calls a serialized wgmma mere information, so -Werror lets it through. Ninja runs this file
as a script, which is why it imports nothing from its package.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

_FUNCTION = re.compile(r"Function properties for (\S+)")
_SPILL = re.compile(r"\b[1-9]\d* bytes spill (stores|loads)")
_LOST_OVERLAP = re.compile(
    r"Potential Performance Loss|are serialized|setmaxnreg.* ignored|warpgroup\.wait is injected"
)
# ptxas numbers the remarks that deserve a reader, as in "(C7510)".
_ROUTINE = re.compile(r"ptxas info\s*: (?!\(C\d+\))|\s+\d+ bytes stack frame")


def find_faults(report: str) -> list[str]:
    """One line for each spill, serialized wgmma and ignored setmaxnreg."""
    faults = []
    function = ""
    for line in report.splitlines():
        if match := _FUNCTION.search(line):
            function = match[1]
        elif _SPILL.search(line):
            faults.append(f"registers spill in {function}: {line.strip()}")
        elif _LOST_OVERLAP.search(line):
            faults.append(line.partition(":")[2].strip())
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--faults", choices=("ignore", "warning", "error"), required=True)
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()

    nvcc = subprocess.run(
        arguments.command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    arguments.log.write_text(nvcc.stdout)
    for line in nvcc.stdout.splitlines():
        if not _ROUTINE.match(line) and not _LOST_OVERLAP.search(line):
            print(line)

    faults = [] if arguments.faults == "ignore" else find_faults(nvcc.stdout)
    for fault in faults:
        print(f"{arguments.log.resolve()}: {arguments.faults}: {fault}")
    return nvcc.returncode or int(bool(faults) and arguments.faults == "error")


if __name__ == "__main__":
    sys.exit(main())
