"""Execute a user's method file, and hash it together with the local modules that it imports.

A local module is one outside the standard library, promea and the installed distributions: it lies beside
the method file, on `sys.path`, or in an editable installation.
"""

import ast
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from promea.errors import PromeaError, get_first_line
from promea.utils.storage import hash_json

IMPORT_FUNCTIONS = ("import_module", "__import__")


class UncachedLoader(SourceFileLoader):
    """Always compiles the source. A bytecode cache misses an edit of equal size within the same second."""

    def path_stats(self, path: str) -> Mapping[str, Any]:
        raise OSError("bytecode caching is disabled")


class MethodImporter:
    """The `sys.meta_path` finder of one method file. Its directory never shadows an installed library."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.module_name = f"promea_method_{path.stem.replace('.', '_')}"
        self.host_modules = frozenset(sys.modules)
        self.packages = {self.module_name}
        """The top-level modules that this importer loads, and unloads again."""
        self.is_executing = False
        self.sources: dict[str, Path] = {}
        """The file of each local module, by module name."""
        self.source_hash = ""

    def execute_file(self) -> ModuleType:
        """Execute the method file, and set `sources` and `source_hash`."""
        # As a package, so that `from . import helper` works too.
        spec = importlib.util.spec_from_file_location(
            self.module_name,
            self.path,
            loader=UncachedLoader(self.module_name, str(self.path)),
            submodule_search_locations=[str(self.path.parent)],
        )
        assert spec is not None and spec.loader is not None, "a loader was passed"
        # Dataclasses and the compiler look a module up by its name.
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        self.is_executing = True
        try:
            spec.loader.exec_module(module)
        finally:
            self.is_executing = False
        self._collect_sources(spec, self._list_loaded_modules())
        self.source_hash = self.hash_sources()
        return module

    def hash_sources(self) -> str:
        digests = {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in self.sources.items()}
        digest = digests.pop(self.module_name)
        if digests:
            digest = hash_json([digest, digests])
        return f"sha256:{digest}"

    def unload(self) -> None:
        sys.meta_path.remove(self)
        for name in self._list_loaded_modules():
            del sys.modules[name]

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (fullname.partition(".")[0] in self.packages or (self.is_executing and path is None)):
            return None
        spec = self._find_top_level_spec(fullname) if path is None else PathFinder.find_spec(fullname, path)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = UncachedLoader(fullname, spec.loader.path)
        return spec

    def _list_loaded_modules(self) -> list[str]:
        return [name for name in list(sys.modules) if name.partition(".")[0] in self.packages]

    def _find_top_level_spec(self, name: str) -> ModuleSpec | None:
        """Return the spec of the local module `name`, or None for a library or a missing module."""
        if name in sys.stdlib_module_names or name in ("promea", "__main__"):
            return None
        if name in self.host_modules:
            spec = getattr(sys.modules.get(name), "__spec__", None)
        else:
            finders = [
                finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")
            ]
            specs = (finder.find_spec(name, None) for finder in finders)
            spec = next(filter(None, specs), None)
        if spec is not None and _is_installed(spec):
            return None
        sibling = PathFinder.find_spec(name, [str(self.path.parent)])
        if name in self.host_modules:
            if sibling and sibling.origin and not (spec and spec.origin and _is_same_file(spec, sibling)):
                raise ImportError(f"another module {name!r} is imported already: rename {sibling.origin!r}")
            return spec
        # A directory without `__init__.py` has no origin, and yields to a regular module.
        if sibling and (sibling.origin or spec is None or spec.origin is None):
            spec = sibling
        if spec is not None:
            self.packages.add(name)
        return spec

    def _collect_sources(self, method_spec: ModuleSpec, loaded_names: Iterable[str]) -> None:
        """Follow the import statements too, since those inside functions have not been executed yet."""
        specs: dict[str, ModuleSpec | None] = {}

        def visit_module(name: str) -> ModuleSpec | None:
            if name in specs:
                return specs[name]
            parent_name, _, child_name = name.rpartition(".")
            if not parent_name:
                spec = method_spec if name == self.module_name else self._find_top_level_spec(name)
            elif (parent := visit_module(parent_name)) and parent.submodule_search_locations:
                spec = PathFinder.find_spec(child_name, list(parent.submodule_search_locations))
            else:
                spec = None
            specs[name] = spec
            if spec is not None and spec.origin is not None:
                self.sources[name] = Path(spec.origin)
                package = parent_name if spec.submodule_search_locations is None else name
                for imported_name in _parse_imports(self.sources[name], package):
                    visit_module(imported_name)
            return spec

        for name in loaded_names:
            visit_module(name)


def execute_method_file(path: Path) -> ModuleType:
    """Execute the file with freshly imported local modules, which replace those of the previous file."""
    if previous := _get_importer():
        previous.unload()
    importlib.invalidate_caches()
    importer = MethodImporter(path.resolve())
    sys.meta_path.insert(0, importer)
    try:
        return importer.execute_file()
    except Exception as error:
        importer.unload()
        raise PromeaError(
            f"cannot run the method file {str(path)!r}: {type(error).__name__}: {get_first_line(error)}"
        ) from error


def hash_method_sources(path: str | Path) -> str:
    """Return "sha256:" and a digest of the method file and of every local module that it imports.

    Without local imports this is the digest of the file. The file is executed unless it is loaded already
    and unchanged, since it may extend `sys.path` or compute the name of a module.
    """
    importer, resolved_path = _get_importer(), Path(path).resolve()
    with suppress(FileNotFoundError):
        if importer and importer.path == resolved_path and importer.hash_sources() == importer.source_hash:
            return importer.source_hash
    execute_method_file(Path(path))
    importer = _get_importer()
    assert importer is not None, "execute_method_file installs it"
    return importer.source_hash


def _get_importer() -> MethodImporter | None:
    return next((finder for finder in sys.meta_path if isinstance(finder, MethodImporter)), None)


def _is_installed(spec: ModuleSpec) -> bool:
    """Return whether a top-level module lies beside distribution metadata, or has no file at all."""
    locations = list(spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else []))
    return not locations or any(any(Path(path).parent.glob("*.dist-info")) for path in locations)


def _is_same_file(first: ModuleSpec, second: ModuleSpec) -> bool:
    return Path(str(first.origin)).resolve() == Path(str(second.origin)).resolve()


def _parse_imports(path: Path, package: str) -> Iterator[str]:
    """Yield the absolute name of every module that the file may import. Some names are only attributes."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # an extension module, or a file whose import raises
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                with suppress(ImportError):
                    parent_name = importlib.util.resolve_name("." * level + (module or ""), package)
                    yield from (f"{parent_name}.{alias.name}" for alias in aliases)
            case ast.Call(
                func=ast.Name(id=function) | ast.Attribute(attr=function),
                args=[ast.Constant(value=str(name)), *_],
            ) if function in IMPORT_FUNCTIONS and name:
                with suppress(ImportError):
                    yield importlib.util.resolve_name(name, package)
