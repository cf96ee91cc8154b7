"""Keeps secrets and the job's data out of alerts, which leave the node."""

import ast
import linecache
import re
import tokenize
from collections.abc import Iterable, Iterator
from functools import lru_cache

from memwatch.interruptions import suppress_own

MASK = '"..."'
_LOOKUPS = ("get", "setdefault", "pop", "register_buffer", "add_module")
# From Python 3.12 on, a formatted string is several tokens.
_OPENS, _CLOSES = ("FSTRING_START", "TSTRING_START"), ("FSTRING_END", "TSTRING_END")


@lru_cache(maxsize=256)
def masked_line(file: str, number: int) -> str | None:
    """The line without its comment and the contents of its strings. None if it cannot be told which parts those are."""
    lines = linecache.getlines(file)
    with suppress_own(SyntaxError, tokenize.TokenError, IndexError, ValueError):
        text, masked, column = lines[number - 1], "", 0
        for start, end, replacement in _private_spans(lines, number):
            masked += text[column : start[1] if start[0] == number else 0] + replacement
            column = end[1] if end[0] == number else len(text)
        return (masked + text[column:]).strip() or None
    return None


def _private_spans(lines: list[str], number: int) -> Iterator[tuple[tuple[int, int], tuple[int, int], str]]:
    """Read from the top of the file, since the line may lie inside a string."""
    opened: list[tuple[int, int]] = []
    for token in tokenize.generate_tokens(iter(lines).__next__):
        kind, start = tokenize.tok_name[token.type], token.start
        if kind in _OPENS:
            opened.append(start)
        elif kind in _CLOSES:
            start = opened.pop()
        if opened or token.end[0] < number:
            continue
        if start[0] > number:
            return
        if kind == "ERRORTOKEN" and token.string.strip():  # such as a quote that is never closed
            raise SyntaxError(kind)
        if kind in ("STRING", "COMMENT", *_CLOSES):
            yield start, token.end, "" if kind == "COMMENT" else MASK


def is_spelt_as_key(key: str, files: Iterable[str]) -> bool:
    """Whether the source names this key. Any other is data: a patient's address, a token, a path."""
    return any(key in "".join(linecache.getlines(file)) and key in _keys_in(file) for file in files)


@lru_cache(maxsize=64)
def _keys_in(file: str) -> frozenset[object]:
    """Subscripts, a dict's keys, names in a list, keywords and attributes, but not a value such as `token = "..."`."""
    names: list[object] = []
    literals: list[ast.expr | None] = []
    with suppress_own(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            match node:
                case ast.Subscript(slice=key):
                    literals.append(key)
                case ast.Dict(keys=keys) | ast.List(elts=keys) | ast.Tuple(elts=keys) | ast.Set(elts=keys):
                    literals += keys
                case ast.Call(func=ast.Attribute(attr=method), args=[key, *_]) if method in _LOOKUPS:
                    literals.append(key)
                case ast.keyword(arg=name) | ast.Attribute(attr=name):
                    names.append(name)
    return frozenset(names + [node.value for node in literals if isinstance(node, ast.Constant)])


def describe_error(error: BaseException) -> str:
    """Python quotes the keys and values that it complains of. These four quote our paths, or names in code."""
    text = (
        str(error)
        if isinstance(error, OSError | ImportError | AttributeError | TypeError)
        else re.sub(r"""(['"]).*\1""", MASK, str(error))
    )
    return f"{type(error).__name__}: {text}"
