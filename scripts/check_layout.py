"""Checks that crates depend on one another only as docs/architecture.md says, and that no files import in a circle."""

import ast
import graphlib
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]

# What each crate may depend on. It may also depend on whatever those may.
ARROWS = {
    "graph": [],
    "graph/onnx": ["graph"],
    "graph/hub": ["graph/onnx"],
    "proto/shm": [],
    "proto": ["graph", "proto/shm"],
    "client": ["proto", "graph/onnx"],
    "client/recorder": ["client"],
    "client/reports": ["client"],
    "client/files": ["graph"],
    "client/bench": ["client", "client/files"],
    "client/cli": ["client/reports", "client/bench"],
    "client/python": ["client/recorder", "client/reports"],
    "server/ipc": ["graph", "proto/shm"],
    "server/compiler": ["graph", "proto/shm"],
    "server/cpu": ["server/compiler"],
    "server/cuda": ["server/compiler"],
    "server/worker": ["server/ipc", "server/cpu", "server/cuda"],
    "server/doctor": ["server/ipc", "server/cuda"],
    "server/runtime": ["server/ipc", "proto"],
    "server/serving": ["server/runtime", "graph/hub"],
    "server/front": ["server/serving"],
    "server": ["server/front", "server/worker", "server/doctor", "client/reports"],
}

USE = re.compile(r"^ *(pub\S* )?use ([\w:{},*\s]+);", re.MULTILINE)

Imports = dict[Path, set[Path]]
ModulePath = tuple[str, ...]


def allowed(crate: str) -> set[str]:
    return {each for lower in ARROWS[crate] for each in {lower} | allowed(lower)}


def wrong_arrows() -> Iterator[str]:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "*/Cargo.toml"]
    listed = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split()
    manifests = {str(Path(path).parent): tomllib.loads((ROOT / path).read_text()) for path in listed}
    folders = {manifest["package"]["name"]: folder for folder, manifest in manifests.items()}
    for folder, manifest in manifests.items():
        if folder.startswith("tests/"):
            continue
        if folder not in ARROWS:
            yield f"{folder} is not among the arrows; add it here and in docs/architecture.md"
            continue
        tables = [manifest, *manifest.get("target", {}).values()]
        used = {folders[name] for table in tables for name in table.get("dependencies", {}) if name in folders}
        yield from (f"{folder} may not depend on {other}" for other in sorted(used - allowed(folder)))


def flattened(tree: str) -> Iterator[list[str]]:
    """The paths that one Rust `use` names."""
    stack: list[list[str]] = [[]]
    path: list[str] = []
    for token in re.findall(r"\w+|[{},]", re.sub(r"\bas \w+", "", tree) + ","):
        if token == "{":
            stack.append(stack[-1] + path)
        elif token not in ",}":
            path.append(token)
            continue
        elif path:
            yield stack[-1] + path
        if token == "}":
            stack.pop()
        path = []


class RustCrate:
    """Follows each import to the file that defines its item, so that a re-export is no dependency."""

    def __init__(self, source: Path) -> None:
        self.files: dict[ModulePath, Path] = {}
        for file in source.rglob("*.rs"):
            parts = file.relative_to(source).with_suffix("").parts
            self.files[parts[:-1] if parts[-1] in ("mod", "lib") else parts] = file
        self.code = {module: self.without_tests_and_comments(file) for module, file in self.files.items()}

    @staticmethod
    def without_tests_and_comments(file: Path) -> str:
        return re.sub(r"//.*", "", file.read_text().split("#[cfg(test)]\nmod tests")[0])

    def definer(self, module: ModulePath, path: list[str]) -> ModulePath | None:
        """The module that defines what `path` names, as seen from `module`. It is None for another crate's item."""
        if path[0] not in ("crate", "super", "self") and (*module, path[0]) not in self.files:
            return None
        for name in path:
            if name in ("crate", "super"):
                module = () if name == "crate" else module[:-1]
            elif (*module, name) in self.files:
                module = (*module, name)
            elif name != "self":
                trees = [tree for _, tree in USE.findall(self.code[module])]
                origins = [each for tree in trees for each in flattened(tree) if each[1:][-1:] == [name]]
                return self.definer(module, origins[0]) if origins else module
        return module

    def imports(self) -> Imports:
        imports: Imports = {}
        for module, code in self.code.items():
            paths = [path for is_public, tree in USE.findall(code) if not is_public for path in flattened(tree)]
            inline = re.findall(r"(?<![\w:])\w+(?:::\w+)+", USE.sub("", code))
            definers = {self.definer(module, path) for path in paths + [each.split("::") for each in inline]}
            imports[self.files[module]] = {self.files[each] for each in definers - {module} if each is not None}
        return imports


def python_imports(package: Path) -> Imports:
    imports: Imports = {}
    for file in package.rglob("*.py"):
        nodes = [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)]
        imports[file] = {
            file.parents[node.level - 1] / f"{(node.module or alias.name).replace('.', '/')}.py"
            for node in nodes
            if node.level
            for alias in node.names
        }
    return imports


def circles(imports: Imports) -> Iterator[str]:
    while True:
        try:
            graphlib.TopologicalSorter(imports).prepare()
            return
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            yield "these import in a circle: " + " -> ".join(str(file.relative_to(ROOT)) for file in circle)
            imports[circle[0]].discard(circle[1])


def main() -> None:
    problems = list(wrong_arrows())
    for crate in ARROWS:
        problems += circles(RustCrate(ROOT / crate / "src").imports())
    problems += circles(python_imports(ROOT / "client/python/python/telegpu"))
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
