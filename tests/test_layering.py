"""Imports point one way."""

import ast

import pytest

from support import ROOT

RANKS = [
    {"errors", "spelling", "version"},
    {"compiled", "extras", "limits", "report"},
    {"formats"},
    {"tensors"},
    {"graphs"},
    {"model"},
    {"architectures"},
    {"engine", "running", "presets"},
    {"huggingface", "ipu", "verification"},
    {"api"},
    {"gpt2", "gptj", "training", "__init__"},
    {"cli"},
    {"__main__"},
]
RANK = {room: rank for rank, rooms in enumerate(RANKS) for room in rooms}


def imports(room):
    files = [*(ROOT / "gptmap").glob(f"{room}.py"), *(ROOT / "gptmap").glob(f"{room}/*.py")]
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("room", sorted({path.stem for path in (ROOT / "gptmap").iterdir()} - {"py", "__pycache__"}))
def test_a_room_imports_only_from_those_below(room):
    used = {name.split(".")[1] for name in imports(room) if name.startswith("gptmap.")} - {room}
    assert {other for other in used if RANK.get(other, RANK["__init__"]) >= RANK[room]} == set()


def test_the_forward_pass_knows_no_table_and_no_geometry():
    used = {".".join(name.split(".")[1:3]) for name in imports("verification") if name.startswith("gptmap.")}
    assert {name for name in used if not name.startswith(("verification.", "errors."))} == {
        "tensors.kernels",
        "formats.stored",
    }
