"""Finds the statements of a Triton kernel's source that compute an access's address and mask.

The trace has only the lines that survive constant folding, and a launch that breaks a rule has no trace.
"""

import ast
import functools
import linecache

from .source_lines import SourcePosition

_MASK_INDICES = {"load": 1, "store": 2, "atomic_add": 2, "atomic_max": 2, "atomic_min": 2}


@functools.lru_cache(maxsize=8)
def _list_functions(source: str) -> list[ast.FunctionDef]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]


def _contains_line(node: ast.expr | ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _collect_names(*nodes: ast.AST) -> set[str]:
    return {child.id for node in nodes for child in ast.walk(node) if isinstance(child, ast.Name)}


def list_index_statements(access: SourcePosition) -> list[SourcePosition]:
    """Returns the first line of each statement, the most direct first."""
    if not access.path.endswith(".py"):
        return []
    functions = _list_functions("".join(linecache.getlines(access.path)))
    names: set[str] = set()
    definitions = []
    for node in (node for each in functions if _contains_line(each, access.line) for node in ast.walk(each)):
        match node:
            case ast.Call(ast.Attribute(attr=method)) if method in _MASK_INDICES:
                if _contains_line(node, access.line):
                    masks = [keyword.value for keyword in node.keywords if keyword.arg == "mask"]
                    names |= _collect_names(*node.args[:1], *node.args[_MASK_INDICES[method] :][:1], *masks)
            case ast.Call(ast.Attribute(attr="where"), [condition, *_]) if _contains_line(node, access.line):
                names |= _collect_names(condition)
            case ast.Assign(targets, value):
                definitions.append((node.lineno, _collect_names(*targets), _collect_names(value)))
            case ast.AugAssign(target, value=value) | ast.For(target, value):
                definitions.append((node.lineno, _collect_names(target), _collect_names(value)))
    definitions.sort(key=lambda definition: abs(definition[0] - access.line))
    lines: list[int] = []
    while names:
        used = [
            (line, sources) for line, targets, sources in definitions if targets & names and line not in lines
        ]
        lines += [line for line, _ in used]
        names = {name for _, sources in used for name in sources}
    return [SourcePosition(access.path, line) for line in lines]
