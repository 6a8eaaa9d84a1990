"""Time a workload beside its floor, after checking the accuracy of the code that it runs."""

import argparse
import json
import sys
from typing import Any

from model_executor.bench.workloads import (
    BATCHINGS,
    OVER_HTTP,
    SESSIONS,
    SPECULATING,
    WITH_ADAPTERS,
    WITH_TOOLS,
    WORKLOADS,
)
from model_executor.cli.options import add_settings, settings_of
from model_executor.core.errors import ConfigError, printable, suggest

_ON_THEIR_OWN = ("embed", "moe-layer", "startup", "scheduling", "update")
NAMES = (*WORKLOADS, *OVER_HTTP, *WITH_TOOLS, *WITH_ADAPTERS, *SESSIONS, *SPECULATING, *BATCHINGS, *_ON_THEIR_OWN)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument(
        "--workload", action="append", metavar="NAME", help=f"repeatable; default single. One of: {', '.join(NAMES)}"
    )
    parser.add_argument("--baseline", action="store_true", help="also time transformers")
    parser.add_argument("--profile", action="store_true", help="also show where the GPU's time goes, kernel by kernel")
    parser.add_argument("--json", action="store_true", help="print the results as JSON, and the table on stderr")


def run(arguments: argparse.Namespace) -> int:
    names = [name.strip() for given in arguments.workload or ["single"] for name in given.split(",")]
    for name in names:
        if name not in NAMES:
            raise ConfigError(f"There is no workload {name!r}. {suggest(name, NAMES)}")
    from model_executor.bench.suite import environment, run_suite

    settings = settings_of(arguments)
    report, table, rows = environment(settings), sys.stderr if arguments.json else sys.stdout, []
    print(printable(f"{report['model']} on {report['card']}"), file=table, flush=True)
    for row in run_suite(settings, names, baseline=arguments.baseline, profile=arguments.profile):
        rows.append(row)
        print(_describe(row), file=table, flush=True)
    if arguments.json:
        print(json.dumps({**report, "results": rows}, indent=2))
    accurate = all(row["accuracy"]["passed"] for row in rows if row.get("accuracy"))
    return 0 if accurate and not any(row.get("failed") for row in rows) else 1


def _describe(row: dict[str, Any]) -> str:
    line = f"{row['workload']:<30}{_duration(row['seconds']):>10}"
    if row.get("floor"):
        line += f"   floor {_duration(row['floor'])} ({row['floor'] / row['seconds']:.0%})"
    if row.get("growth"):
        line += f"   {row['growth']:.1f} times the last"
    for twin in filter(row.get, ("offline", "base", "plain")):
        line += f"   {row['ratio']:.3f} times the {twin} {_duration(row[twin])}"
    if "drafted_tokens" in row:
        line += f"   {row['accepted_tokens']:,} of {row['drafted_tokens']:,} drafts accepted"
    if "batchings" in row:
        line += f"   different results in {row['batchings']} batchings: {row['results']}"
        line += f"   prompt logprobs {'equal' if row['replay_equal'] else 'differ from'} the sampled ones"
    if "sleep_seconds" in row:
        line += f"   sleep {_duration(row['sleep_seconds'])}, wake {_duration(row['wake_seconds'])}"
    if row.get("asleep_bytes") is not None:
        line += f", {row['asleep_bytes'] / 1e9:.2f} GB held asleep"
    for peer in ("transformers", "sentence-transformers"):
        if row.get(peer):
            line += f"   {peer} {_duration(row[peer])}"
    if accuracy := row.get("accuracy"):
        ratios = ", ".join(f"{phase} {ratio:.2f}" for phase, ratio in accuracy.items() if phase != "passed")
        line += f"   accuracy {'passed' if accuracy['passed'] else 'FAILED'} ({ratios} of transformers' error)"
    elif "accuracy" in row:
        line += "   accuracy not checked: no reference has an fp8 cache or quantised weights in shares"
    for phase, seconds in row.get("phases", {}).items():
        line += f"\n{seconds:>10.2f} s  {phase}"
    for entry in row.get("profile", [])[:16]:
        each = _duration(entry["seconds"] / entry["calls"])
        line += f"\n{_duration(entry['seconds']):>12} = {entry['calls']:>6} x {each:>8}  {entry['kernel']}"
    return line


def _duration(seconds: float) -> str:
    if seconds >= 0.1:
        return f"{seconds:#.4g} s" if seconds < 1 else f"{seconds:.3f} s"
    return f"{seconds * 1e3:#.4g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
