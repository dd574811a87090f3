"""Imports point one way, families stay in their folders, and only the command line spells a flag."""

import ast
import re

import pytest

from gptmap.architectures import APPLICATIONS, MODEL_TYPES

from support import ROOT

pytestmark = pytest.mark.any_stack

FAMILIES = [application.name for application in APPLICATIONS]
PACKAGE = ROOT / "gptmap"
FILES = sorted(PACKAGE.rglob("*.py"))
RANKS = [
    {"errors", "layer_names", "progress", "version"},
    {"compiled", "kinds", "limits", "report", "results"},
    {"formats"},
    {"tensors"},
    {"graphs"},
    {"model"},
    {"architectures"},
    {"classifier", "presets", "execution"},
    {"huggingface", "ipu"},
    {"verification", "bridge"},
    {"api"},
    {"launcher"},
    {*FAMILIES, "training", "__init__"},
    {"cli"},
    {"__main__"},
]
RANK = {room: rank for rank, rooms in enumerate(RANKS) for room in rooms}
FAMILY_WORDS = re.compile(r"gpt-?[23j]|neox|llama(?!3\b)|\bt5\b|bloom|dolly|pythia|nanogpt|mnli", re.IGNORECASE)
OWN_KEYS = re.compile(r"\b(n_embd|n_head|n_layer|wte|wpe|c_attn|d_model|embed_tokens|embed_in|query_key_value)\b")


def parts(file):
    return file.relative_to(PACKAGE).with_suffix("").parts


def imports(file):
    """Yield the parts of each name that a file imports from gptmap, by a statement or by a string."""
    tree = ast.parse(file.read_text("utf-8"))
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from (tuple(name.split(".")[1:]) for name in names if name.startswith("gptmap."))
    yield from ((*module, "*") for module in imported_by_string(tree, parts(file)[:-1]))


def imported_by_string(tree, package):
    """Yield the modules that a file's strings name, if it hands import_module a name of gptmap's."""
    calls = [node for node in ast.walk(tree) if getattr(getattr(node, "func", None), "id", "") == "import_module"]
    if not any(re.search("gptmap|__name__|__package__", ast.dump(call)) for call in calls):
        return
    texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    named = {(*base, *text.replace("gptmap.", "").split(".")) for text in texts for base in ((), package)}
    modules = named.intersection(map(parts, FILES))
    assert modules, "import_module is given a name that this test cannot follow"
    yield from modules


def test_an_import_by_a_string_is_seen():
    assert list(imported_by_string(ast.parse('import_module("gptmap.cli.process")'), ())) == [("cli", "process")]
    with pytest.raises(AssertionError, match="cannot follow"):
        list(imported_by_string(ast.parse('import_module(f"gptmap.architectures.{name}.graph")'), ()))


def may_name_families(file):
    room, *rest = parts(file)
    if room == "architectures":
        return rest[0] in FAMILIES or rest == ["__init__"]
    return room in (*FAMILIES, "launcher", "presets", "training")


def without_docstrings(file):
    """A docstring may name a family as an example, since it cannot make the code depend on one."""
    text = file.read_text("utf-8")
    nodes = [
        node for node in ast.walk(ast.parse(text)) if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef))
    ]
    docstrings = [node.body[0] for node in nodes if ast.get_docstring(node)]
    skipped = {number for node in docstrings for number in range(node.lineno, node.end_lineno + 1)}
    return "\n".join(line for number, line in enumerate(text.splitlines(), 1) if number not in skipped)


def family_words(text):
    layouts = [layout.name for entry in MODEL_TYPES for layout in entry.table.layouts]
    return FAMILY_WORDS.findall(text) + OWN_KEYS.findall(text) + [name for name in layouts if name in text]


def test_a_room_imports_only_from_those_below():
    upward = []
    for file in FILES:
        room = parts(file)[0]
        used = {module[0] for module in imports(file)} - {room}
        upward += [(file.name, other) for other in used if RANK.get(other, RANK["__init__"]) >= RANK[room]]
    assert upward == []


def test_no_shared_code_names_a_family():
    found = {file: family_words(without_docstrings(file)) for file in FILES if not may_name_families(file)}
    assert found
    assert {file: words for file, words in found.items() if words} == {}


@pytest.mark.parametrize("line", ['if model_type == "gptj":', "# as in Llama", 'fields["n_embd"]', '"t5-lm"'])
def test_a_familys_name_would_be_noticed(line):
    assert family_words(line)


def test_the_proof_knows_no_table_and_no_geometry():
    """A forward pass that shared those with the converter would share their mistakes too."""
    graphs = [PACKAGE / "architectures" / family / "graph.py" for family in FAMILIES]
    waiting = [*graphs, *PACKAGE.glob("graphs/*.py"), *PACKAGE.glob("verification/*.py")]
    reached = set()
    while waiting:
        for module in set(imports(waiting.pop())) - reached:
            reached.add(module)
            if module[0] == "architectures" and module[2] != "config":  # a family's other proof files
                waiting.append(PACKAGE.joinpath(*module[:3]).with_suffix(".py"))
    forbidden = {"table", "dims", "mapping", "stock_graph", "edits", "ipu"}
    assert ("graphs", "placements", "HeadByHead") in reached
    assert {module for module in reached if forbidden.intersection(module[:-1])} == set()


def test_only_the_command_line_spells_a_flag():
    flag = re.compile(r"(?<![\w-])--[a-z]")
    # Results print as their commands do, the kernel has compiler flags, and the launcher has those of the scripts.
    library = [file for file in FILES if parts(file)[0] not in ("cli", "results", "compiled", "launcher")]
    assert [file for file in library if flag.search(file.read_text("utf-8"))] == []


def module_graph():
    """Map each module to those that it imports. A package stands for its __init__."""
    modules = {tuple(part for part in parts(file) if part != "__init__"): file for file in FILES}

    def module_of(name):
        return name if name in modules else name[:-1]

    return {name: {module_of(used) for used in imports(file)} - {name} for name, file in modules.items()}


def in_circles(graph):
    """What remains when the modules that import nothing are taken away, again and again."""
    while leaves := {name for name, used in graph.items() if not used}:
        graph = {name: used - leaves for name, used in graph.items() if name not in leaves}
    return sorted(graph)


def test_no_imports_go_in_a_circle():
    assert in_circles(module_graph()) == []
    assert in_circles({"a": {"b"}, "b": {"a"}, "c": set()}) == ["a", "b"]
