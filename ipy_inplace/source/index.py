"""Which cell or file a code object came from, and which span an instruction stands for."""

from __future__ import annotations

import ast
import itertools
import linecache
import re
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ipy_inplace.core.places import Frame, Site
from ipy_inplace.source.bytecode import (
    Instruction,
    is_top_level,
    nested_code,
    offset_in,
    twin_in,
    written_name,
)
from ipy_inplace.source.library_frames import is_plumbing, library_frame
from ipy_inplace.source.notebook import Notebook
from ipy_inplace.source.ownership import (
    full_path,
    imported_files,
    is_library,
    module_globals,
    telling_folders,
    users_file,
)
from ipy_inplace.source.placement import Placement, align, is_definition_at, place_timed
from ipy_inplace.source.text import Source, character_column

_CELL_FILE = re.compile(r"ipykernel_\d+|ipython-input-")
_TIMED_FILES = ("<timed exec>", "<timed eval>", "<magic-timeit>")
_LONGEST_SPAN = 12
_CHANGED = Frame(line=0, code="")
"""Stands for a frame whose file no longer holds its code."""
_serial = itertools.count(1)


class SourceIndex:
    """The cells run so far and the files they use. It gives no answer rather than a guess."""

    def __init__(
        self, cells: Sequence[Source] = (), namespace: Mapping[str, object] | None = None
    ) -> None:
        self.cells = cells
        self.namespace = namespace or {}
        self._versions = [version for cell in cells for version in _with_replaced(cell)]
        self._applied = {cell.compiled_as: cell for cell in self._versions if cell.compiled_as}
        self._bound: set[Source] = set()
        self.changed_files: set[str] = set()
        """The paths of the files that no longer hold some code that was imported from them."""
        self._files: dict[str, Source | None] = {}
        self._library_files: dict[str, Source | None] = {}
        self._compiled: dict[str, Source] = {}
        self._placed: dict[tuple[str, int | None], tuple[Source, Placement] | None] = {}
        # By id, with the code to keep that id alive: a code object hashes its whole content.
        self._twins: dict[int, tuple[CodeType, CodeType | None]] = {}
        self._positions: dict[int, tuple[CodeType, list[tuple[int | None, ...]]]] = {}
        self._whole: dict[Source, CodeType] = {}
        self._frames: dict[tuple[int, int, Source | None], tuple[CodeType, Frame | None]] = {}
        self._shown: dict[int, tuple[Frame, Source]] = {}

    @cached_property
    def notebook(self) -> Notebook:
        return Notebook(self.cells)

    def file(self, path: str) -> Source | None:
        path = full_path(path)
        if path not in self._files:
            folders = telling_folders(path, [*self._files, *self._imported_files])
            self._files[path] = Source.read(path, folders)
        return self._files[path]

    @cached_property
    def _imported_files(self) -> list[str]:
        return imported_files()

    def use_file(self, source: Source) -> None:
        """Take this for the file's text, in place of what is on disk."""
        self._files[full_path(source.file or "")] = source

    def library_file(self, path: str) -> Source | None:
        """Return a library's file.

        These are kept apart from the user's, since no fix may edit them.
        """
        if path not in self._library_files:
            self._library_files[path] = Source.read(path)
        return self._library_files[path]

    def users_files(self) -> list[Source]:
        """Return the user's modules that are imported, and any other file met so far."""
        for path in self._imported_files:
            self.file(path)
        return [source for source in self._files.values() if source]

    def compile(self, source: Source, tree: ast.Module | None = None) -> CodeType:
        """Compile a source, or a tree made of its nodes, under a name that leads back to it."""
        if tree is None:
            if source not in self._whole:
                self._whole[source] = self.compile(source, source.plain.tree or ast.Module([], []))
            return self._whole[source]
        name = next((name for name, known in self._compiled.items() if known is source), None)
        if name is None:
            name = f"<re-run {next(_serial)} of {source.label}>"
            self._compiled[name] = source
            # TorchScript and inspect read their source from here.
            linecache.cache[name] = (0, None, [line + "\n" for line in source.plain.lines], name)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return compile(tree, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)

    def counterpart(self, code: CodeType, edited: CodeType) -> CodeType | None:
        """Return the code that takes the place of a function's `code`, in its source as `edited`
        has it.

        The whole source is compiled, since a method compiled alone would lose `super()`.
        """
        if (start := self._start(code)) is None:
            return None
        source, twin, line = start
        old, new = (
            [part for part in nested_code(whole) if part.co_qualname == twin.co_qualname]
            for whole in (self.compile(source), edited)
        )
        pairs = zip(old, new, strict=False)
        return next((after for before, after in pairs if before.co_firstlineno == line), None)

    def definition(self, code: CodeType) -> tuple[Source, ast.FunctionDef | ast.Lambda] | None:
        """Return the `def` or `lambda` that a function of the user's was made from."""
        if (start := self._start(code)) is None:
            return None
        source, _, line = start
        for node in self.bound(source).nodes:
            is_lambda = isinstance(node, ast.Lambda) and code.co_name == "<lambda>"
            if is_definition_at(node, code.co_name, line) or (is_lambda and node.lineno == line):
                return source, node
        return None

    def _start(self, code: CodeType) -> tuple[Source, CodeType, int] | None:
        """Return a function's source, its code as that compiles it, and its first line there."""
        source, placement = self.locate(code) or (None, None)
        if source and placement:
            return source, code, placement.get(code.co_firstlineno, (0,))[0]
        twin = source and self.twin(code, source)
        return (source, twin, twin.co_firstlineno) if source and twin else None

    def holds(self, module: ModuleType) -> bool:
        """Whether a module's file still has the code of the functions and classes in the module."""
        values = list(module_globals(module).values())
        values += [m for v in values if issubclass(type(v), type) for m in vars(v).values()]
        source = self.file(users_file(module) or "")
        codes = (value.__code__ for value in values if type(value) is FunctionType)
        own = (code for code in codes if code.co_filename == users_file(module))
        return source is not None and all(self.twin(code, source) for code in own)

    def close(self) -> None:
        for name in self._compiled:
            linecache.cache.pop(name, None)

    def site(self, stack: Iterable[Instruction], during: int | None = None) -> Site | None:
        """Return the innermost line of the user's code in a stack taken while cell `during` ran.

        Return None if that code is in no text any more, since a caller's line would be a wrong one.
        """
        frames = self._all_frames(stack, during)
        own = [frame for frame in frames if not frame.library]
        if not own or own[-1] is _CHANGED:
            return None
        site = Site(**vars(own[-1]), stack=tuple(f for f in frames if f is not _CHANGED))
        self._shown[id(site)] = site, self.source_of(own[-1])
        return site

    def site_of(self, source: Source, node: ast.AST) -> Site:
        frame = source.frame(*source.span(node))
        site = Site(**vars(frame), stack=(frame,))
        self._shown.update({id(frame): (frame, source), id(site): (site, source)})
        return site

    def whole_line(self, site: Site) -> Site:
        source = self.source_of(site)
        whole = Site(**vars(source.whole_line(site.line, site.function)), stack=site.stack)
        self._shown[id(whole)] = whole, source
        return whole

    def frames(self, stack: Iterable[Instruction], during: int | None = None) -> list[Frame]:
        return [frame for frame in self._all_frames(stack, during) if frame is not _CHANGED]

    def _all_frames(self, stack: Iterable[Instruction], during: int | None) -> list[Frame]:
        frames: list[Frame] = []
        outer: tuple[Source, int] | None = None
        for code, lasti in stack:
            installed = is_library(code.co_filename)
            if installed and (not frames or is_plumbing(code)):
                continue
            located = None if installed else self.locate(code, during, outer)
            key = id(code), lasti, located and located[0]
            if key not in self._frames:
                own = located and self._frame(*located, code, lasti)
                self._frames[key] = code, library_frame(code, lasti) if installed else own
            if (frame := self._frames[key][1]) is None:
                continue
            if located:
                outer = located[0], frame.line
                self._shown[id(frame)] = frame, located[0]
            if not located or frame.line not in located[0].plain.headers:
                frames.append(frame)
        return frames

    def source_of(self, frame: Frame) -> Source:
        """Return the version of the text that one of this index's frames points into."""
        return self._shown[id(frame)][1]

    def node(self, frame: Frame) -> Any:
        """Return the statement or expression at a frame, if its text is known."""
        if frame.library or not frame.code:
            return None
        span = (frame.line, frame.column), (frame.end_line, frame.end_column)
        return self.bound(self.source_of(frame)).node_at(*span)

    def bound(self, source: Source) -> Source:
        """Return the same source, once it knows which of its names are modules."""
        if source not in self._bound:
            self._bound.add(source)
            modules = list(sys.modules.values()) if source.file else []
            own = (module_globals(m) for m in modules if users_file(m) == source.file)
            source.bind(next(own, self.namespace))
        return source

    def as_written(self, site: Site | None) -> Site | None:
        """Move a site in edited code to the user's own text.

        Return None if an edit added its line.
        """

        def move(frame: Frame) -> Frame | None:
            source = None if frame.library else self.source_of(frame)
            if source is None or source.original is None:
                return frame
            line, end = (source.original_lines.get(n) for n in (frame.line, frame.end_line))
            if line is None:
                return None
            if end and source.lines[frame.line - 1] == source.original.lines[line - 1]:
                span = (line, frame.column), (end, frame.end_column)
                return source.original.frame(*span, frame.function)
            return source.original.whole_line(line, frame.function)

        if site is None or (own := move(site.own_frames[-1])) is None:
            return None
        return Site(**vars(own), stack=tuple(filter(None, map(move, site.stack))))

    def locate(
        self, code: CodeType, during: int | None = None, outer: tuple[Source, int] | None = None
    ) -> tuple[Source, Placement | None] | None:
        """Return the source of the user's `code`; a placement of None leaves lines and columns
        alone.
        """
        name = code.co_filename
        if name in self._compiled:
            return self._compiled[name], None
        if name in self._applied:
            return self._applied[name], None
        if is_library(name):
            return None
        if name in _TIMED_FILES:
            return place_timed(code, self._newest_first(during), outer, self.compile)
        if not _CELL_FILE.search(name) and (source := self.file(name)):
            return source, None
        if (name, during) not in self._placed:
            compiled = [line.rstrip("\r\n") for line in linecache.getlines(name)]
            # Identical cells share a file name in a kernel, but not in the terminal.
            numbered = re.match(r"<ipython-input-(\d+)-", name)
            cells = self._newest_first(int(numbered[1]) if numbered else during)
            matches = ((cell, place) for cell in cells if (place := align(compiled, cell)))
            self._placed[name, during] = next(matches, None)
        return self._placed[name, during]

    def _newest_first(self, last: int | None) -> list[Source]:
        return [cell for cell in self._versions[::-1] if last is None or (cell.cell or 0) <= last]

    def _frame(
        self, source: Source, placement: Placement | None, code: CodeType, lasti: int
    ) -> Frame | None:
        twin = self.twin(code, source) if placement is None else code
        if twin is None:
            self.changed_files.add(source.file or source.label)
            return _CHANGED
        line, end_line, column, end_column = self._position(twin, offset_in(twin, code, lasti))
        function = None if is_top_level(code) else written_name(twin)
        if line is None:
            return None

        def place(number: int, byte_column: int) -> tuple[int, int] | None:
            if placement is None:
                return number, character_column(source.plain.lines[number - 1], byte_column)
            if number not in placement:
                return None
            number, shift, text = placement[number]
            return number, shift + character_column(text, byte_column)

        start, end = place(line, column or 0), place(end_line or line, end_column or 0)
        if start is None:
            return None
        is_magic = placement is not None and "get_ipython()" in placement[line][2]
        node = source.node_at(start, end) if end else None
        if isinstance(node, ast.For) and source.span(node) == (start, end):  # stands for iterating
            start, end = source.span(node.iter)
        if end is None or end <= start or is_magic or end[0] - start[0] > _LONGEST_SPAN:
            return source.whole_line(start[0], function)
        if node and isinstance(
            getattr(node, "ctx", None), ast.Store
        ):  # `x[i] = y` points at `x[i]` only
            statement = source.statement(node)
            if isinstance(statement, (ast.Assign, ast.AugAssign)):
                start, end = source.span(statement)
        return source.frame(start, end, function)

    def _position(self, code: CodeType, lasti: int) -> tuple[int | None, ...]:
        if id(code) not in self._positions:
            self._positions[id(code)] = code, list(code.co_positions())
        _, positions = self._positions[id(code)]
        index = max(lasti, 0) // 2
        return positions[index] if index < len(positions) else (None,) * 4

    def twin(self, code: CodeType, source: Source) -> CodeType | None:
        """Return the same code as the file's present text compiles it; None if it does not.

        Its own lines are off once lines were added above it, or `%autoreload` has patched it.
        """
        if code.co_filename in self._compiled or code.co_filename in self._applied:
            return code
        if id(code) not in self._twins:
            self._twins[id(code)] = code, twin_in(self.compile(source), code)
        return self._twins[id(code)][1]


def _with_replaced(cell: Source) -> list[Source]:
    return [*_with_replaced(cell.replaces), cell] if cell.replaces else [cell]
