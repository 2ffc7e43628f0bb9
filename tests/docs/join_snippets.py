"""Joins the manual's C++ blocks into one program. Usage: join_snippets.py OUTPUT PAGE...

A block that defines main() runs as it is. Any other is the body of a function that is given a new
host group, `group`. Compiler messages and failed assertions name the page and the line.
"""

import re
import sys
from pathlib import Path

PROLOGUE = """#undef NDEBUG
#include <algorithm>
#include <array>
#include <cassert>
#include <chrono>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <thread>
#include <vector>

#include <symmem/allocator.h>
#include <symmem/device.hpp>
#include <symmem/symmem.hpp>
"""


def main(output, *pages):
    definitions = []
    calls = []
    for page in pages:
        text = Path(page).read_text(encoding="utf-8")
        for block in re.finditer(r"^```cpp\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            name = f"snippet_{len(calls)}"
            line = text.count("\n", 0, block.start(1)) + 1
            code = f'\n#line {line} "{page}"\n{block[1]}'
            if "int main()" in code:
                # The prologue has included its headers already, outside the namespace.
                code = code.replace("int main()", "void run()")
                definitions.append(f"namespace {name} {{{code}}}")
                calls.append(f"{name}::run();")
            else:
                parameter = "[[maybe_unused]] const symmem::Group& group"
                definitions.append(f"static void {name}({parameter}) {{{code}}}")
                calls.append(f"{name}(symmem::Group::from_environment());")
    if not calls:
        sys.exit("the pages have no C++ blocks")
    program = [PROLOGUE, *definitions, "int main() {", *calls, "}\n"]
    Path(output).write_text("\n".join(program), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
