"""Running the samples of a page. Run this file to refresh the output that the pages show, on the real models."""

import math
import os
import re
import shlex
import subprocess
import sys
import tempfile
from itertools import takewhile, zip_longest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|console|python|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
RUNNABLE = [
    page for page in PAGES if re.search(r"^```(python|console|sh\ngptmap )", page.read_text("utf-8"), re.MULTILINE)
]
NUMBER = re.compile(r"(-?\d+\.\d+(?:e[-+]\d+)?|\d+e-\d+)")  # whole numbers must match exactly
CORPUS = "Some text to train on. " * 20
MOST_LINES = 44


def run_page(page, run_command):
    """Return the page with fresh output in its console blocks. `run_command` gives a status and the two streams."""
    namespace = {}
    Path("corpus.txt").write_text(CORPUS)

    def command(line):
        """Run one line, which may end in `> FILE` or `| tail -N`, and in `# status N` if that is not 0."""
        words = shlex.split(line, comments=True)[1:]
        expected = re.search(r"# status (\d)", line)
        file = words[-1] if ">" in words else None
        tail = int(words[-1]) if "|" in words else 0
        status, out, err = run_command(list(takewhile(lambda word: word not in (">", "|"), words)))
        assert status == (int(expected[1]) if expected else 0), line + out + err
        if file:
            Path(file).write_text(out, "utf-8")
        lines = (err + ("" if file else out)).replace(f"{Path.cwd()}/", "").splitlines()[tail:]
        return lines if len(lines) <= MOST_LINES else [*lines[:7], "…", *lines[-4:]]

    def block(match):
        language, code = match.groups()
        if language == "yaml":
            Path(code.split()[1]).write_text(code)  # its first line is "# name"
        elif language == "python":
            exec(code, namespace)
        shown = []
        for line in code.splitlines():
            if language == "sh" and line.startswith("gptmap "):
                command(line)
            elif language == "console" and line.startswith("$ gptmap "):
                shown += [line, *command(line[2:])]
        return "\n".join(["```console", *shown, "```"]) if language == "console" else match[0]

    return BLOCK.sub(block, page.read_text("utf-8"))


def differing_lines(shown, real):
    """Return the pairs of lines that differ between two versions of a page, by more than a machine's rounding."""
    return [pair for pair in zip_longest(shown.splitlines(), real.splitlines(), fillvalue="") if not are_alike(*pair)]


def are_alike(shown, real):
    """Whether two lines have the same words, and nearly the same numbers. Errors below 1e-4 are only rounding."""
    first, second = (NUMBER.split(" ".join(re.sub("█{4,}", "████", line).split())) for line in (shown, real))
    if first[::2] != second[::2]:
        return False
    pairs = zip(first[1::2], second[1::2])
    return all(math.isclose(float(a), float(b), rel_tol=0.05, abs_tol=2e-4) for a, b in pairs)


def in_a_process(words):
    done = subprocess.run([sys.executable, "-m", "gptmap", *words], capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]] or RUNNABLE:
        if "```console" in page.read_text("utf-8"):
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                page.write_text(run_page(page, in_a_process), "utf-8")
