"""One build's side of ``benchmarks.compare``. It uses the device only when told to.

It prints a result as a line of JSON, and ``READY`` where it then waits for a line of input.
"""

import sys

READY = "ready"


def wait_for_turn() -> None:
    print(READY, flush=True)
    if not sys.stdin.readline():
        sys.exit("the comparison has ended")


def main(build: str, *arguments: str) -> None:
    sys.path.insert(0, build)  # before anything imports mirgemm
    from benchmarks import options
    from benchmarks.runner import run_suites

    suites, method, _ = options.parse(["--no-peers", *arguments], "", "benchmarks.compare OLD NEW")
    wait_for_turn()
    for _, results, _ in run_suites(suites, method, wait_for_turn):
        for result in results:
            print(result.to_json())


if __name__ == "__main__":
    main(*sys.argv[1:])
