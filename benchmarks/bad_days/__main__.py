"""python -m benchmarks.bad_days [PART_OF_A_NAME ...]

Prints a line for each day, and exits with 1 if one has lost or doubled anything.
"""

import argparse
import sys

from benchmarks.bad_days import agents, overload, services

DAYS = [*agents.DAYS, *overload.DAYS, *services.DAYS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the days whose names contain one")
    parser.add_argument("--list", action="store_true", help="describe the days, and run none")
    args = parser.parse_args()
    days = [day for day in DAYS if any(each in day.__name__ for each in args.names or [""])]
    if not days:
        parser.error("no day has such a name; see --list")
    if args.list:
        return print(*(f"{day.__name__}\n    {day.__doc__}" for day in days), sep="\n")
    line = "{:38} {:>8} {:>9} {:>5} {:>7}  {}".format
    print(line("day", "accepted", "succeeded", "lost", "doubled", ""))
    went_wrong = False
    for day in days:
        tally = day()
        print(line(day.__name__, *tally), flush=True)
        went_wrong |= bool(tally.lost or tally.doubled)
    return int(went_wrong)


if __name__ == "__main__":
    sys.exit(main())
