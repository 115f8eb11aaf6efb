"""What compiled callers rely on in ferrostat.h, as names and values. Run it to print a new baseline."""

import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path

INCLUDE = Path(__file__).parents[2] / "include"
CC = os.environ.get("CC", "cc")


def _split(declaration):
    """The name and the type in `const void *input` or `uint32_t grid[3]`."""
    before, name, after = re.fullmatch(r"\s*(.*?)(\w+)(\[\d+\])?\s*", declaration).groups("")
    return name, (before + after).strip()


def _signature(result, parameters):
    types = [_split(parameter)[1] for parameter in parameters.split(",") if parameter != "void"]
    return f"{result.strip()} ({', '.join(types)})"


def _evaluate(expressions):
    """The compiler's value for each integer expression."""
    prints = "".join(f'printf("%lld\\n", (long long)({expression}));\n' for expression in expressions)
    source = f"#include <ferrostat.h>\n#include <stdio.h>\nint main(void) {{\n{prints}}}\n"
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "facts"
        subprocess.run([CC, f"-I{INCLUDE}", "-xc", "-", "-o", program], input=source, text=True, check=True)
        return subprocess.check_output([program], text=True).split()


@functools.cache
def facts():
    """Maps "kind name" to a value. The kinds are constant, type, function, size, field and offset."""
    text = re.sub(r"//.*", "", (INCLUDE / "ferrostat.h").read_text())
    # The version is the one thing that every release changes.
    numbers = {
        f"constant {name}": name for name in re.findall(r"#define (FERROSTAT_(?!VERSION)\w+) \S", text)
    }
    code = " ".join(re.sub(r"#.*", "", text).split())
    found = {}
    for struct, body in re.findall(r"typedef struct (\w+) {(.*?)}", code):
        numbers[f"size {struct}"] = f"sizeof({struct})"
        for name, type_ in map(_split, body.split(";")[:-1]):
            found[f"field {struct}.{name}"] = type_
            numbers[f"offset {struct}.{name}"] = f"offsetof({struct}, {name})"
    for name, type_ in map(_split, re.findall(r"typedef ([^{(;]+);", code)):
        found[f"type {name}"] = type_
    for result, name, parameters in re.findall(r"typedef ([^{(;]+)\(\*(\w+)\)\((.*?)\);", code):
        found[f"type {name}"] = _signature(result, parameters)
    for result, name, parameters in re.findall(r"([\w *]+?)\b(ferrostat_\w+)\((.*?)\);", code):
        found[f"function {name}"] = _signature(result, parameters)
    return found | dict(zip(numbers, _evaluate(numbers.values()), strict=True))


def of_kind(kind):
    return {key.split()[1]: value for key, value in facts().items() if key.startswith(kind + " ")}


def breaks(baseline, current):
    """The baseline's facts that no longer hold. A struct may grow, since its old offsets are facts too."""

    def holds(key, value):
        return (
            int(current.get(key, 0)) >= int(value) if key.startswith("size ") else current.get(key) == value
        )

    return {key: (value, current.get(key)) for key, value in baseline.items() if not holds(key, value)}


if __name__ == "__main__":
    for key, value in facts().items():
        print(f"{key} = {value}")
