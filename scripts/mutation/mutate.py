"""Run the tests against small deliberate faults, and list those that no test notices. For Linux and Python 3.11+.

    pip install cosmic-ray coverage
    python scripts/mutation/mutate.py SCRATCH [AREA ...]

It works on a copy in SCRATCH. A mutant meets the tests that reach its line, quickest first, for `--seconds` at most.
Run it again with the same SCRATCH, and each survivor meets the tests that it has not met yet, new ones among them.
After a change to the source, start with an empty SCRATCH.
"""

import argparse
import difflib
import gc
import importlib
import json
import math
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, SimpleNamespace

import coverage
import pytest
import tomllib
from _pytest.runner import runtestprotocol
from mutants import SEED, mutants_of

ROOT = Path(__file__).resolve().parents[2]
AREAS = tomllib.loads(Path(__file__).with_name("areas.toml").read_text())
LIBRARIES = ["torch", "hypothesis", "click", "safetensors.numpy", "safetensors.torch", "yaml"]
LIBRARIES += [f"transformers.models.{x}.modeling_{x}" for x in ("gpt2", "gptj", "llama", "gpt_neox", "t5", "bloom")]
MEMORY_LIMIT = 4 * 2**30
TIME_LIMIT = 60


def forked(function, *arguments):
    """Call it in a child, with a temporary folder of its own. None if the child dies."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        answer = Path(folder, "answer.json")
        child = os.fork()
        if not child:
            try:
                tempfile.tempdir = os.environ["TMPDIR"] = folder
                answer.write_text(json.dumps(function(*arguments)))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        return json.loads(answer.read_text()) if answer.exists() else None


def with_tests(files, function):
    """Collect these files, and call the function with their tests by name. None if they cannot be imported."""
    results = [None]

    def pytest_runtestloop(session):
        if session.items and not session.testsfailed:
            results.append(function({item.nodeid: item for item in session.items}))
        return True

    options = ["-o", "addopts=", "-m", "not hub", "--assert=plain", "--capture=sys", "--tb=no", "--no-summary", "-qq"]
    pytest.main([*options, *sorted(files)], plugins=[SimpleNamespace(pytest_runtestloop=pytest_runtestloop)])
    return results[-1]


def passes(item):
    subprocess.Popen.__init__ = lambda *_, **__: pytest.skip("another process would not have the mutant")
    return not any(report.failed for report in runtestprotocol(item, log=False))


def survey(test_file):
    """The cost of each test that passes, and the lines that it reaches. Under "" are those that importing reaches."""
    tracer = coverage.Coverage(data_file=None, config_file=False, include="gptmap/*")

    def measure(items):
        costs = {"": 0}
        for name, item in items.items():
            tracer.switch_context(name)
            start = sum(os.times()[:4])
            if passes(item):
                costs[name] = sum(os.times()[:4]) - start
        return costs

    tracer.start()
    tests = {name: {"cost": cost, "lines": {}} for name, cost in (with_tests([test_file], measure) or {"": 0}).items()}
    tracer.stop()
    for file in tracer.get_data().measured_files():
        for line, names in tracer.get_data().contexts_by_lineno(file).items():
            for name in set(names) & set(tests):
                tests[name]["lines"].setdefault(os.path.relpath(file), []).append(line)
    return tests


def choose_tests(mutant, tests, kills, seconds):
    """Cheap tests come first, then again those that have killed in this file, and those that take another path."""
    path = mutant["path"]
    folder = os.path.dirname(mutant["path"])

    def reaches(lines):
        if mutant["on_import"]:  # it may matter to any test of its folder
            return any(os.path.dirname(file) == folder for file in lines)
        return mutant["line"] in lines.get(path, ())

    def traits(name):
        lines = tests[name]["lines"]
        return {name.partition("[")[0], *lines, *lines.get(path, ())}

    def worth(name):
        return (0.2 + len(left[name] - seen) ** 0.5) * (1 + 3 * kills[path, name]) / (tests[name]["cost"] + 0.05)

    left = {name: traits(name) for name in tests if name and reaches(tests[name]["lines"])}
    seen = set().union(*(left.pop(name, ()) for name in mutant["met"]))
    while affordable := [name for name in left if tests[name]["cost"] <= seconds]:
        best = max(affordable, key=worth)
        seen |= left.pop(best)
        seconds -= tests[best]["cost"]
        yield best


def first_failure(names, items):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (TIME_LIMIT // 6, TIME_LIMIT // 6))
    signal.alarm(TIME_LIMIT)
    return next((name for name in names if name in items and not passes(items[name])), "")


def try_imported_afresh(mutant, names):
    code = compile(mutant["source"], os.path.abspath(mutant["path"]), "exec")
    get_code = SourceFileLoader.get_code
    SourceFileLoader.get_code = lambda self, name: code if self.path == code.co_filename else get_code(self, name)
    return with_tests({name.partition("::")[0] for name in names}, lambda items: first_failure(names, items))


def try_in_place(mutant, names, items, functions):
    """Giving the loaded functions new code saves importing and collecting."""
    codes = [compile(mutant["source"], os.path.abspath(mutant["path"]), "exec")]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    by_place = {(code.co_filename, code.co_firstlineno, code.co_qualname): code for code in codes}
    for function in functions:
        old = function.__code__
        function.__code__ = by_place.get((old.co_filename, old.co_firstlineno, old.co_qualname), old)
    return first_failure(names, items)


def remembered(path, make):
    if not path.exists():
        path.write_text(json.dumps(make()))
    return json.loads(path.read_text())


def make_mutants(area):
    for file in sorted(file for pattern in AREAS[area]["files"] for file in Path("gptmap").glob(pattern)):
        original = file.read_text()
        for line, source in mutants_of(str(file), original):
            differences = difflib.unified_diff(original.split("\n"), source.split("\n"), n=0)
            change = " ".join(text[1:].strip() for text in list(differences)[2:] if text[0] == "+") or "(deleted)"
            yield {"path": str(file), "line": line, "source": source, "change": change, "met": [], "killer": ""}


def run_area(area, scratch, seconds, deadline):
    files = [str(file) for pattern in AREAS[area]["tests"] for file in Path("tests").glob(pattern)]
    tests = {}
    imported = set()
    record = scratch / f"{area}.json"
    for file in files:
        version = zlib.crc32(Path(file).read_bytes())
        tests.update(remembered(scratch / f"{Path(file).stem}.{version}.json", lambda file=file: forked(survey, file)))
        imported |= {(path, line) for path, lines in tests[""]["lines"].items() for line in lines}
    mutants = remembered(record, lambda: list(make_mutants(area)))
    for mutant in mutants:
        is_table = Path(mutant["path"]).match("architectures/*/table.py")
        mutant["on_import"] = is_table or (mutant["path"], mutant["line"]) in imported

    def try_survivors(on_import, trial, *arguments):
        kills = Counter((mutant["path"], mutant["killer"]) for mutant in mutants)
        shuffled = random.Random(SEED).sample(mutants, len(mutants))
        for mutant in sorted(shuffled, key=lambda mutant: bool(mutant["met"])):
            is_due = not mutant["killer"] and mutant["on_import"] == on_import and time.monotonic() < deadline
            if is_due and (names := list(choose_tests(mutant, tests, kills, seconds))):
                killer = forked(trial, mutant, names, *arguments)
                mutant.update(killer="(crash or limit)" if killer is None else killer, met=mutant["met"] + names)
                kills[mutant["path"], killer] += 1
                record.write_text(json.dumps(mutants))

    def try_all_in_place(items):
        for path in {mutant["path"] for mutant in mutants}:
            importlib.import_module(path[: -len(".py")].replace("/", "."))
        functions = [found for found in gc.get_objects() if type(found) is FunctionType]
        gc.freeze()
        try_survivors(False, try_in_place, items, functions)

    forked(with_tests, files, try_all_in_place)
    mutants = json.loads(record.read_text())
    try_survivors(True, try_imported_afresh)
    return mutants


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=lambda text: Path(text).resolve())
    parser.add_argument("areas", nargs="*", default=list(AREAS), help=", ".join(AREAS))
    parser.add_argument("--seconds", type=float, default=3, help="of tests for each mutant")
    parser.add_argument("--minutes", type=float, default=math.inf, help="for each area; the order is seeded")
    options = parser.parse_args()
    options.scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.scratch) as copy:
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
        os.chdir(copy)
        sys.path[0] = tempfile.tempdir = copy
        os.environ.update(PYTHONPATH=copy, OMP_NUM_THREADS="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
        for library in LIBRARIES:
            importlib.import_module(library)
        gc.freeze()
        for area in options.areas:
            mutants = run_area(area, options.scratch, options.seconds, time.monotonic() + 60 * options.minutes)
            survivors = [mutant for mutant in mutants if not mutant["killer"]]
            for mutant in survivors:
                print(f"{mutant['path']}:{mutant['line']}: {mutant['change']}  [met {len(mutant['met'])} tests]")
            print(f"{area}: {len(survivors)} of {len(mutants)} are alive", flush=True)


if __name__ == "__main__":
    main()
