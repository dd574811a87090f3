"""Small deliberate faults: cosmic-ray's operators, and two kinds that it lacks."""

import ast
import random
import re

from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code
from cosmic_ray.operators.provider import OperatorProvider

SEED = 0
SWAPS_PER_TABLE = 30
# cosmic-ray would put every operator in the place of every other. These are the near misses.
NEAR_MISSES = """
    Add_Sub Sub_Add Mul_Add Mul_FloorDiv Div_Mul Div_FloorDiv FloorDiv_Mul Mod_FloorDiv Pow_Mul RShift_LShift
    LShift_RShift BitOr_BitAnd BitAnd_BitOr Eq_NotEq Eq_GtE Eq_LtE NotEq_Gt NotEq_Lt Lt_LtE Lt_NotEq LtE_Lt LtE_Gt
    Gt_GtE Gt_NotEq GtE_Gt GtE_Lt Is_IsNot IsNot_Is Delete_Not Delete_USub Delete_Invert
"""
CONFUSABLE = [
    ["HIDDEN", "HEADS", "INNER", "QKV", "KV", "GATED", "TOKENS", "LOGITS", "POSITIONS", "CLASSES"],
    ["AsIs", "Linear", "Interleaved", "InterleavedLinear"],
    ["Role.WORD_EMBEDDING", "Role.LOOKUP", "Role.MATRIX", "Role.BIAS", "Role.HEAD_BIAS", "Role.SCORE", "Role.GAIN"],
    ["Axis.TP", "Axis.TP2", "Axis.ATTENTION"],
    ["Task.BARE", "Task.GENERATION", "Task.PRETRAINING"],
]


def mutants_of(path, source):
    """Pairs of a line's number, and the source with a fault in that line."""
    found = [*_cosmic_rays(source), *_dropped_statements(source)]
    if path.endswith(("table.py", "rows.py")) and "model/table" not in path:
        swaps = [*_swapped_words(source), *_swapped_strings(source)]
        found += random.Random(SEED).sample(swaps, min(len(swaps), SWAPS_PER_TABLE))
    return sorted(found)


def _cosmic_rays(source):
    provider = OperatorProvider()
    nodes = list(ast_nodes(get_ast(source)))
    tree = ast.parse(source)
    hints = [getattr(node, "annotation", None) or getattr(node, "returns", None) for node in ast.walk(tree)]
    spans = [((hint.lineno, hint.col_offset), (hint.end_lineno, hint.end_col_offset)) for hint in hints if hint]
    for name in provider:
        replacement = name.partition("_")[2]
        if name.startswith("Variable") or (replacement and replacement not in NEAR_MISSES.split()):
            continue
        operator = provider[name]()
        starts = [start for node in nodes for start, _ in operator.mutation_positions(node)]
        for occurrence, start in enumerate(starts):
            if not any(first <= start < last for first, last in spans):
                mutated = mutate_code(source, operator, occurrence)
                yield start[0], mutated.replace("CosmicRayTestingException", "ZeroDivisionError")


def _dropped_statements(source):
    for node in ast.walk(ast.parse(source)):
        is_action = isinstance(node, ast.Expr) and not isinstance(node.value, ast.Constant)
        if is_action or isinstance(node, (ast.Raise, ast.AugAssign)):
            lines = source.split("\n")
            blanks = [""] * (node.end_lineno - node.lineno)
            lines[node.lineno - 1 : node.end_lineno] = [" " * node.col_offset + "pass", *blanks]
            yield node.lineno, "\n".join(lines)


def _swapped_words(source):
    """Another dimension, form, role, axis or task of those that the file can name."""
    choice = random.Random(SEED).choice
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Load):
            word = ast.unparse(node)
            above = "\n".join(source.split("\n")[: node.lineno - 1])
            others = [other for group in CONFUSABLE if word in group for other in group if other != word]
            known = [other for other in others if re.search(rf"\b{other.partition('.')[0]}\b", above)]
            if known:
                yield node.lineno, _replaced(source, node, choice(known))


def _swapped_strings(source):
    """Two names change places: the same argument of two calls of one function."""
    last_seen = {}
    for call in ast.walk(ast.parse(source)):
        for place, node in enumerate(call.args if isinstance(call, ast.Call) else []):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                key = ast.unparse(call.func), place
                other = last_seen.get(key)
                last_seen[key] = node
                if other and other.lineno != node.lineno and other.value != node.value:
                    half_done = _replaced(source, node, repr(other.value))
                    yield node.lineno, _replaced(half_done, other, repr(node.value))


def _replaced(source, node, text):
    lines = source.split("\n")
    line = lines[node.lineno - 1]
    lines[node.lineno - 1] = line[: node.col_offset] + text + line[node.end_col_offset :]
    return "\n".join(lines)
