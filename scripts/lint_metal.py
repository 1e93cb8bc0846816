#!/usr/bin/env python3
"""Find what Metal refuses but the emulator's compiler accepts: scripts/lint_metal.py FILE...

It follows each file's includes, and reads only the branches that Metal compiles. It expects clang-format's layout.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SPACE = r"\b(device|constant|threadgroup|thread|QUERN_THREAD)\b"

Finding = tuple[int, str]  # a place in the text, and what is wrong there

FORBIDDEN = {
    r"\b(double|long long)\b": "Metal has no such type",
    r"\b(new|delete|goto|virtual|try|catch|throw|noexcept|typeid|dynamic_cast|register|thread_local|union|asm)\b": (
        "Metal has no such keyword"
    ),
    r"\b(vertex|fragment|quad|ray_data|object_data|main)\b": "Metal reserves this name",
    r"\bstd::|#include <(?!metal_stdlib>)": "Metal has no C++ library",
    r"\b__builtin_\w+": "Metal doesn't document clang's built-in functions",
    r"(?<!enum )\b(struct|class) \w+(<[^;{]*>)?( final)?\s+:(?!:)": "Metal has no derived classes",
    r"(?<![\w\])\[])\[[\w&=, ]*\] ?[({]": "Metal 3.0 has no lambdas",
    r"\b(requires|concept|consteval)\b|\bauto&? \[|\bnamespace \w+::|[{,]\s*\.\w+ =|\b0x[\da-f.]+p": (
        "Metal 3.0 is C++14"
    ),
    r"\bthread_elements\b": "the layout of a simdgroup matrix is unspecified",
}

# An entry point's parameters, as apple_gpu.mm binds them and the emulator passes them.
PARAMETERS = [
    (r"constant \S+&", "buffer(0)"),
    (r"constant uint&", "buffer(1)"),
    (r"threadgroup \w+\*", "threadgroup(0)"),
    ("uint2", "threadgroup_position_in_grid"),
    ("uint2", "threadgroups_per_grid"),
    ("uint2", "threads_per_threadgroup"),
    ("uint", "thread_index_in_simdgroup"),
    ("uint", "simdgroup_index_in_threadgroup"),
]
ATTRIBUTES = {"nodiscard", *(attribute for _, attribute in PARAMETERS)}


def metal_text(source: str) -> str:
    """Blanks comments, the ends of a macro's lines, and the branches for other compilers."""
    source = re.sub(r"//.*|/\*.*?\*/|\\$", "", source, flags=re.MULTILINE)
    lines = []
    branches: list[tuple[bool, bool]] = []  # whether each is read, and whether one of its kind has been
    for line in source.split("\n"):
        directive = re.match(r"#(ifdef|ifndef|if|elif|else|endif)\b(.*)", line)
        if directive:
            kind, condition = directive.groups()
            was_read = branches.pop()[1] if kind in ("elif", "else", "endif") else False
            holds = kind == "else" or ("__METAL_VERSION__" in condition) != (kind == "ifndef")
            if kind != "endif":
                branches.append((holds and not was_read, holds or was_read))
        lines.append(line if not directive and all(is_read for is_read, _ in branches) else "")
    return "\n".join(lines)


def forbidden_words(text: str) -> Iterator[Finding]:
    for pattern, reason in FORBIDDEN.items():
        for match in re.finditer(pattern, text):
            yield match.start(), f"`{match[0].strip()}`: {reason}"


def pointers_without_a_space(text: str) -> Iterator[Finding]:
    for match in re.finditer(r"\b(?:\w+ )*[\w:]+(?:<[^;{}]*?>)?[*&](?=[\s,)>;])", text):
        if not re.search(SPACE, match[0]):
            yield match.start(), f"`{match[0]}` needs an address space"


def misplaced_variables(text: str) -> Iterator[Finding]:
    """Those outside functions must be `constant`. The emulator knows only the threadgroup memory that the host sets."""
    text = re.sub(r"^#(define \w+(\([^)]*\))?|.*)", lambda match: " " * len(match[0]), text, flags=re.MULTILINE)
    scopes = ["namespace"]
    for match in re.finditer(r"\s*([^;{}]*)([;{}])", text):
        head = re.split(r"\n\s*\n", match[1].rstrip())[-1]  # a macro may end without a semicolon
        head, end = re.sub(r"template <[^>]*>\s*", "", head.lstrip()), match[2]
        is_variable = bool(re.fullmatch(r"(?!using|typedef)[\w:<>*& ]+ \w+(\[.*\])*( =.*)?", head, re.DOTALL))
        opened = re.match(r"namespace|struct|class|enum", head)
        if is_variable and not opened:
            is_static = head.startswith("static ")
            if scopes[-1] == "function":
                if is_static or re.match(r"(threadgroup|constant|QUERN_CONSTANT) [^*&=]*(=|$)", head):
                    yield match.start(1), "a function's variables must be its thread's own"
            elif (is_static or scopes[-1] == "namespace") and not re.search(r"\b(constant|QUERN_CONSTANT)\b", head):
                yield match.start(1), "a variable outside a function must be `constant`"
        if end == "{":
            scopes.append(opened[0] if opened else "function")
        elif end == "}" and len(scopes) > 1:
            scopes.pop()


def wrong_attributes(text: str) -> Iterator[Finding]:
    for match in re.finditer(r"\[\[(.*?)\]\]", text):
        if match[1] not in ATTRIBUTES:
            yield match.start(), f"`{match[0]}` is no attribute that the host or the emulator provides"
    for name, attribute in re.findall(r"#define (\w+) (\[\[.*\]\])", text):
        text = re.sub(rf"(?<!define ){name}", attribute.ljust(len(name)), text)
    for match in re.finditer(r"\bkernel void \S+?\((.*?)\)\s*\{", text, re.DOTALL):
        given = [" ".join(parameter.split()) for parameter in match[1].split(",")]
        if len(given) != len(PARAMETERS):
            yield match.start(), f"a kernel has {len(PARAMETERS)} parameters"
        for parameter, (kind, attribute) in zip(given, PARAMETERS, strict=False):
            if not re.fullmatch(rf"{kind} \w+ \[\[{re.escape(attribute)}\]\]", parameter):
                yield match.start(), f"`{parameter}` must be a `{kind}` with [[{attribute}]]"


def named_formats(text: str) -> Iterator[Finding]:
    headers = "".join(header.read_text() for header in (ROOT / "src/formats").glob("*.h"))
    names = re.findall(r"^  QUERN_\w+_FORMAT\((\w+), \d+\)", headers, re.MULTILINE)
    for match in re.finditer(rf"\b({'|'.join(names)})\b", text):
        yield match.start(), f"`{match[0]}`: kernels are written for classes of formats"


def findings(path: Path, seen: set[Path]) -> Iterator[str]:
    if path in seen:
        return
    seen.add(path)
    text = metal_text(path.read_text())
    for name in re.findall(r'#include "(.*)"', text):
        yield from findings(ROOT / ("include" if name.startswith("quern/") else "src") / name, seen)
    text = re.sub(r'"[^"\n]*"', '""', text)
    checks = [forbidden_words, pointers_without_a_space, misplaced_variables, wrong_attributes]
    for check in [*checks, named_formats] if path.suffix == ".metal" else checks:
        for place, problem in check(text):
            line = text.count("\n", 0, place) + 1
            yield f"{path}:{line}: {problem}"


if __name__ == "__main__":
    read: set[Path] = set()
    problems = [problem for name in sys.argv[1:] for problem in findings(Path(name).resolve(), read)]
    sys.exit("\n".join(problems) or 0)
