"""Lists the public declarations of the headers, as they are written.

It reads both sides of every #if, so the result holds what only nvcc sees, and depends on no
compiler. Namespaces called detail are left out, as is what follows a comment that starts with
"Internal".
"""

import re
from collections import defaultdict
from pathlib import Path

INCLUDE = Path(__file__).resolve().parents[2] / "include"
ENTRY_HEADERS = ("symmem/symmem.hpp", "symmem/device.hpp", "symmem/allocator.h")

INTERNAL = "@internal"
DIRECTIVE = r"^#(?:.*\\\n)*.*"
DECORATION = r'\[\[nodiscard\]\]|\b(SYMMEM_API|inline)\b|__attribute__\(\(visibility\(""\)\)\)'
TABLE = r"SYMMEM_\w+\(SYMMEM_ROW\)"
TEMPLATE = r"(?:template <[^>]*> )?"


def without_comments(text):
    """Also empties the strings, which may hold braces."""

    def replace(match):
        if match[0].startswith('"'):
            return '""'
        return INTERNAL if match[0].startswith("/// Internal") else ""

    return re.sub(r'"(?:\\.|[^"\\\n])*"|//.*', replace, text)


def read_headers(folder):
    """The entry headers, and all that they include."""
    texts, names = {}, list(ENTRY_HEADERS)
    for name in names:
        if name not in texts:
            texts[name] = without_comments((folder / name).read_text(encoding="utf-8"))
            names += re.findall(r"^#include <(symmem/.*)>", texts[name], re.MULTILINE)
    return texts.values()


def macros(text):
    defined = re.findall(r"^#define (\w+)", text, re.MULTILINE)
    internal = re.findall(rf"{INTERNAL}\s+(?:#if.*\n)?((?:#define .*\n)+)", text)
    hidden = re.findall(r"#define (\w+)", "".join(internal))
    return set(defined) - {*hidden, *re.findall(r"^#undef (\w+)", text, re.MULTILINE)}


def declarations(code):
    """Yields what stands before each declaration's braces, and what is inside them or None."""
    start = depth = 0
    for mark in re.finditer(r"[(){};]", code):
        if mark[0] in "({":
            if depth == 0:
                opening = mark.start()
            depth += 1
        elif mark[0] in ")}":
            depth -= 1
            if depth == 0 and mark[0] == "}" and not code[:opening].rstrip().endswith("="):
                yield code[start:opening].strip(), code[opening + 1 : mark.start()]
                start = mark.end()
        elif depth == 0:
            yield code[start : mark.start()].strip(), None
            start = mark.end()
    if depth != 0 or code[start:].strip():
        raise SyntaxError(f"cannot read the declaration at: {code[start:][:200]}")


def enumerators(body):
    value = -1
    for item in filter(str.strip, body.split(",")):
        name, _, given = item.partition("=")
        value = int(given, 0) if given else value + 1
        yield f"{name.strip()} = {value}"


def is_function(head):
    while (simpler := re.sub(r"<[^<>]*>", "", head)) != head:
        head = simpler
    return "(" in head.partition(" = ")[0]


def collect(code, scope, members, is_public=True):
    """Adds to `members`, by scope, what the code declares."""
    fields = 0
    for head, body in declarations(code):
        while label := re.match(r"(public|protected|private): ?", head):
            is_public, head = label[1] == "public", head[label.end() :]
        if not is_public or not head or head.startswith((INTERNAL, "static_assert", "friend")):
            continue
        if match := re.fullmatch(r'namespace ([\w:]+)|extern ""', head):
            collect(body, "::".join(filter(None, [scope, match[1]])), members)
        elif match := re.match(rf"{TEMPLATE}(class|struct|enum class) (?:alignas\S+ )?(\w+)", head):
            if body is None:
                continue
            members[scope].add(head)
            inner = f"{scope}::{match[2]}"
            if match[1] == "enum class":
                members[inner].update(enumerators(body))
            else:
                collect(body, inner, members, match[1] == "struct")
        elif re.match(rf"{TEMPLATE}(concept |constexpr [^(]*=)", head):
            members[scope].add(head.partition(" =")[0])
        elif is_function(head):
            members[scope].add(re.sub(r" = default$| : .*", "", head))
        else:
            # Programs initialise a struct's fields in order.
            is_field = not re.match(rf"{TEMPLATE}(using|static) ", head)
            members[scope].add(f"field {fields}: {head}" if is_field else head)
            fields += is_field


def inherit_from_details(members):
    """Shows a hidden base's members as those of the public class."""
    for scope, heads in list(members.items()):
        for head in list(heads):
            if match := re.search(r"(\w+)( : (?:public )?detail::(\w+))$", head):
                heads.remove(head)
                heads.add(head.removesuffix(match[2]))
                inherited = members[f"{scope}::detail::{match[3]}"]
                members[f"{scope}::{match[1]}"] |= {it for it in inherited if match[3] not in it}


def data_types(folder):
    """What the table of types declares, since its macro is not expanded here."""
    text = (folder / "symmem/types.hpp").read_text(encoding="utf-8")
    for value, (name, element) in enumerate(re.findall(r"^  X\((\w+), +(\S+),", text, re.M)):
        yield f"symmem::DataType: {name} = {value}"
        yield f"symmem: template <> constexpr std::optional<DataType> kDataTypeOf<{element}>"


def list_cpp(_build=None, folder=INCLUDE):
    members = defaultdict(set)
    entries = {f"#include <{name}>" for name in ENTRY_HEADERS} | {*data_types(folder)}
    for text in read_headers(folder):
        entries |= {f"#define {name}" for name in macros(text)}
        code = re.sub(rf"(?m)({INTERNAL}\s*)?{DIRECTIVE}|{DECORATION}|{TABLE}", "", text)
        collect(" ".join(code.split()).replace("( ", "("), "", members)
    inherit_from_details(members)
    for scope, heads in members.items():
        if "detail" not in scope.split("::"):
            entries |= {f"{scope or 'C'}: {head}" for head in heads}
    return entries
