#!/usr/bin/env python3
"""Times PyTorch on the cases in retape-compare's JSON, by the same method, and prints the ratios as Markdown.

A ratio is the peer's time over retape's, so above 1 is better for retape.
"""

import argparse
import json
import statistics
import sys
from functools import partial
from pathlib import Path

import workers
from op_cases import PACKAGE, PEERS, Case, Results, read_results

Timings = dict[str, dict[str, float]]


def key(case: Case, peer: str, pass_name: str) -> str:
    return f"{case.title} | {pass_name} | {peer}"


def load_timings(path: Path | None, hardware: str) -> Timings:
    if path is None or not path.exists():
        return {}
    data = json.loads(path.read_text(encoding="utf-8"))
    if data["hardware"] != hardware:
        raise ValueError(f"{path} was measured on {data['hardware']}, and retape on {hardware}")
    timings: Timings = data["timings"]
    return timings


def save_timings(path: Path | None, hardware: str, timings: Timings) -> None:
    if path is not None:
        draft = path.with_name(path.name + ".tmp")
        draft.write_text(json.dumps({"hardware": hardware, "timings": timings}, indent=1), encoding="utf-8")
        draft.replace(path)


def measure_missing(all_results: list[Results], timings: Timings, arguments: argparse.Namespace) -> int:
    """Gives the number of failures, none of which stops the others."""
    jobs = [
        (name, case, peer, pass_name != "fwd", arguments.seconds)
        for results in all_results
        for case in results.cases
        for peer in case.peers + [PACKAGE] * case.is_in_package
        for pass_name in case.us
        if peer in arguments.peers and (name := key(case, peer, pass_name)) not in timings
    ]
    if not jobs:
        return 0
    import torch_runs  # tables from saved timings need no PyTorch

    on_gpu, failures = jobs[0][1].on_gpu, 0
    count = min(arguments.workers or workers.default_count(on_gpu), len(jobs))
    for name, outcome in workers.results(torch_runs.attempt, jobs, count, partial(torch_runs.set_up, on_gpu)):
        if isinstance(outcome, str):
            failures += 1
            print(f"{name} failed: {outcome}", file=sys.stderr, flush=True)
        else:
            timings[name] = outcome
        save_timings(arguments.timings, all_results[0].hardware, timings)
    return failures


def figure(us: float) -> str:
    return f"{us:.3g}" if us < 100 else f"{us:.0f}"


def table(cases: list[Case], pass_name: str, timings: Timings) -> list[str]:
    peers = [peer for peer in (*PEERS, PACKAGE) if any(key(case, peer, pass_name) in timings for case in cases)]
    if not peers:
        return []
    columns = [*peers, "fastest"] if len(set(peers) - {PACKAGE}) > 1 else peers
    ratios: dict[str, list[float]] = {column: [] for column in columns}
    rows = [["case", "retape", *columns], ["---"] * (len(columns) + 2)]
    for case in cases:
        ours = case.us[pass_name]
        found = {peer: timings[name] for peer in peers if (name := key(case, peer, pass_name)) in timings}
        checked = any("error" in timing for timing in found.values())
        rows.append([case.title, figure(ours) + (f", error {case.error:.1e}" if checked else "") if ours else "WRONG"])
        if rivals := [timing["us"] for peer, timing in found.items() if peer != PACKAGE]:
            found["fastest"] = {"us": min(rivals)}
        for column in columns:
            cell = figure(found[column]["us"]) if column in found else "-"
            if column in found and ours:
                ratios[column].append(found[column]["us"] / ours)
                cell += f" ({ratios[column][-1]:.2f})"
            if "error" in found.get(column, {}):
                cell += f", error {found[column]['error']:.1e}"
            rows[-1].append(cell)
    for name, summary in (("geometric mean", statistics.geometric_mean), ("lowest", min)):
        complete = [len(ratios[column]) == len(cases) > 1 for column in columns]
        if any(complete):
            cells = [f"**{summary(ratios[c]):.2f}**" if ok else "-" for c, ok in zip(columns, complete, strict=True)]
            rows.append([name, "", *cells])
    return [f"### {cases[0].group}, {pass_name}", "", *(f"| {' | '.join(row)} |" for row in rows), ""]


def report(results: Results, timings: Timings) -> str:
    lines = [f"## {results.path.name} on {results.hardware}", "", "Microseconds, with the peer's time over ours.", ""]
    for group in dict.fromkeys(case.group for case in results.cases):
        for pass_name in ("fwd", "fwd+bwd"):
            cases = [case for case in results.cases if case.group == group and pass_name in case.us]
            lines += table(cases, pass_name, timings)
    return "\n".join(lines)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="files from retape-compare --json")
    parser.add_argument("--timings", type=Path, help="keeps the peers' timings; only the missing ones are measured")
    parser.add_argument("--peers", default=",".join(PEERS), help="those to measure, or none (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=0.1, help="spent on each row (default: %(default)s)")
    parser.add_argument("--workers", type=int, help="processes that prepare cases; only one times at once")
    parser.add_argument("--out", type=Path, help="also write the tables there")
    arguments = parser.parse_args()
    arguments.peers = set(arguments.peers.split(",")) - {"none"}
    if unknown := arguments.peers - {*PEERS, PACKAGE}:
        parser.error(f"there is no peer named '{min(unknown)}'")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    try:
        all_results = [read_results(path) for path in arguments.results]
        if len({results.hardware for results in all_results}) > 1:
            raise ValueError("the results come from different hardware")
        timings = load_timings(arguments.timings, all_results[0].hardware)
        failures = measure_missing(all_results, timings, arguments)
        text = "\n".join(report(results, timings) for results in all_results)
        print(text)
        if arguments.out:
            arguments.out.write_text(text, encoding="utf-8")
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        sys.exit(f"ops.py: a file is not one that retape-compare or this script wrote: {error!r}")
    except (OSError, ValueError, ImportError) as error:
        sys.exit(f"ops.py: {error}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
