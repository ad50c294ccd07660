"""Does `auto` find the true maximum? Seeded hard cases against independent likelihoods.

    awkward.py                          cases 0 to 999
    awkward.py --first 5000 --count 300 --kind gaussian --cache FILE
    awkward.py 417 --csv FILE           one case in detail, and its data

A fit is assessed by the reference log-likelihood at its estimate. In tests/reference/,
random_cases.py generates the cases and global_maxima.py finds their maxima.
"""

import argparse
from pathlib import Path

from measure import print_table, time_call

# isort: split
import pandas as pd

from latentmc import InputError
from reference.assessment import FAULTS, TIMEOUT_SECONDS, MaximumCache, assess_fit, try_fit
from reference.random_cases import CASE_KINDS, generate_case, get_case_kind


def run_case(number, cache, timeout, verbose):
    """Fit and assess case `number`, print any fault, and return its row of the summary."""
    case, kind = generate_case(number), get_case_kind(number)
    reference_seconds, _ = time_call(cache.get_maximum, case)
    seconds, result = time_call(try_fit, case, timeout)
    maximum, loglik, faults = assess_fit(case, result, cache)
    is_fitted = not isinstance(result, BaseException)
    if faults or verbose:
        outcome = is_fitted and f"{result.status} at {result.loglik:.3f} {result.reason}"
        print(
            f"{number} {kind}, {case.family}: {', '.join(faults) or 'correct'}. Maximum "
            f"{maximum.kind}, {maximum.loglik:.3f}; at the estimate {loglik:.3f}. "
            f"{seconds:.1f} s, {outcome or repr(result)}",
            flush=True,
        )
    if verbose:
        parameters = [round(float(x), 4) for x in maximum.parameters]
        print(case.options, result, f"The reference maximum is at {parameters}", sep="\n")
    return {
        "number": number,
        "kind": kind,
        "family": case.family,
        "fits": 1,
        "with a maximum": maximum.kind == "finite",
        "multimodal": maximum.local_maximum_count > 1,
        "reliable": is_fitted and result.status.is_reliable,
        "rejected": isinstance(result, InputError),
        **{fault: fault in faults for fault in FAULTS},
        "CPU s": result.seconds if is_fitted else seconds,
        "reference CPU s": reference_seconds,
    }


def print_summary(rows):
    table = pd.DataFrame(rows).set_index("number")
    totals = table.drop(columns=["kind", "family", *list(FAULTS)[-3:]])
    print()
    for column in ("kind", "family"):
        sums = totals.groupby(table[column], sort=False).sum()
        sums.loc["all"] = sums.sum()
        print_table([column, *sums], ([name, *map(round, row)] for name, row in sums.iterrows()))
    for fault, description in FAULTS.items():
        print(f"{table[fault].sum()} {description}:", *table.index[table[fault]])
    seconds = table["CPU s"]
    failure_rate = table["failed"].sum() / max(1, table["with a maximum"].sum())
    print(f"\nFailed: {failure_rate:.1%} of those with a maximum.")
    print(f"CPU s per fit: median {seconds.median():.2f}, mean {seconds.mean():.2f}; the slowest:")
    print(", ".join(f"{number} ({value:.1f})" for number, value in seconds.nlargest(10).items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("numbers", nargs="*", type=int, help="case numbers, instead of a range")
    parser.add_argument("--first", type=int, default=0, help="the first case's number")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--kind", default="", help=f"a substring of: {', '.join(CASE_KINDS)}")
    parser.add_argument("--cache", type=Path, help="a file in which to cache the maxima")
    parser.add_argument("--csv", type=Path, help="write the first case's data to this file")
    parser.add_argument("--limit", type=float, default=TIMEOUT_SECONDS, help="seconds per fit")
    arguments = parser.parse_args()
    numbers = arguments.numbers or range(arguments.first, arguments.first + arguments.count)
    numbers = [n for n in numbers if arguments.kind in get_case_kind(n)]
    cache = MaximumCache(arguments.cache)
    if not numbers:
        parser.error(f"no case in this range is of the kind '{arguments.kind}'")
    if arguments.csv:
        pd.DataFrame(generate_case(numbers[0]).data).to_csv(arguments.csv, index=False, na_rep="NA")
    rows = [run_case(number, cache, arguments.limit, len(numbers) == 1) for number in numbers]
    if len(rows) > 1:
        print_summary(rows)


if __name__ == "__main__":
    main()
