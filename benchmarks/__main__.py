"""Times cacheguard beside its peers. A ratio above 1 means that cacheguard is faster."""

import argparse
import fnmatch
import shlex
import signal
import sys
from pathlib import Path

from . import chart, report
from .cases import CASES
from .contenders import CONTENDERS
from .runner import CORES, Runner


def main() -> int:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument(
        "--only", metavar="GLOB", action="append", help="cases to run, such as 'django hot*'; repeatable"
    )
    parser.add_argument("--quick", action="store_true", help="fewer and shorter rounds")
    parser.add_argument("--peers", action="store_true", help="print every peer's time, not only the best")
    parser.add_argument("--list", action="store_true", help="print the names of the cases")
    parser.add_argument("--save", action="store_true", help="rewrite results.md and ratios.svg in benchmarks/")
    options = parser.parse_args()
    cases = [case for case in CASES if any(fnmatch.fnmatch(case.name, glob) for glob in options.only or "*")]
    if not cases:
        parser.error("no case matches; --list shows their names")
    if options.list:
        print(*(case.name for case in cases), sep="\n")
        return 0
    if absent := [name for name, contender in CONTENDERS.items() if not contender.installed]:
        print(f"Not installed, and left out: {', '.join(absent)}.", file=sys.stderr)
    if not CORES:
        print("This system cannot pin processes to a core, so short timings will vary more.", file=sys.stderr)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    measured, rows, failed = {}, [], False
    print(report.line(report.HEADINGS))
    with Runner(3, 0.03) if options.quick else Runner(9, 0.045) as runner:
        for case in cases:
            measured[case] = results = runner.run(case)
            for row in report.rows_of(case, results):
                rows.append(row)
                print(report.line(row.cells()), flush=True)
            for name, result in results.items():
                failed |= bool(result.error)
                if result.error:
                    print(f"    {name} failed: {result.error}")
                elif options.peers:
                    seconds = [sample.seconds for sample in result.samples]
                    spread = " to ".join(report.duration(pick(seconds)) for pick in (min, max))
                    print(f"    {name:<20} {report.duration(result.seconds):>9}  ({spread})")
    if options.save:
        folder, command = Path(__file__).parent, shlex.join([parser.prog, *sys.argv[1:]])
        (folder / "results.md").write_text(report.markdown(measured, rows, command, runner.rounds), "utf-8")
        (folder / "ratios.svg").write_text(chart.svg(rows), "utf-8")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
