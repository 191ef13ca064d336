"""The tree of the lines that an env's calls have passed through."""

from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Literal, NamedTuple

from canter.profiling.operands import Operands, first_argument, is_on_scalar, operands_of
from canter.profiling.ownership import CANTER, Ownership

_MOST_NODES, _DEEPEST = 20_000, 64


class Site(NamedTuple):
    """A line of the env's own code, or the function of a library that such a line has called.

    Attributes:
        function: For a library, its name begins with that of its module.
        first_line: The line at which the function is defined.
        wrapper: The name of the wrapper whose code this is, or that has called it. None within the env itself.
        operands: What the line calls. For a NumPy function, `on_scalars` is 1 if it was given a plain number.
    """

    kind: Literal["own", "library", "canter"]
    file: str
    line: int
    function: str
    first_line: int = 0
    wrapper: str | None = None
    operands: Operands = Operands()


class Node:
    """A site, as reached by one path of calls.

    Attributes:
        lines: The nodes of the same call's lines, by number. None within a library, whose lines are not told apart.
        calls: The node that a call from here leads to, by the id of the code that is called.
    """

    __slots__ = "calls", "depth", "lines", "parent", "site"

    def __init__(self, site: Site, parent: "Node | None", lines: "dict[int, Node] | None") -> None:
        self.site, self.parent, self.lines = site, parent, lines
        self.depth: int = parent.depth + 1 if parent else 0
        self.calls: dict[int, Node] = {}

    def stack(self) -> tuple[Site, ...]:
        """The sites from the env's outermost down to this one."""
        return tuple(self._upwards())[::-1]

    def _upwards(self) -> Iterator[Site]:
        node = self
        while node.parent:
            yield node.site
            node = node.parent


class Tree:
    """Makes the nodes. Its root stands for canter's own code."""

    def __init__(self, ownership: Ownership) -> None:
        self.ownership, self._size = ownership, 0
        self.root = Node(Site("canter", "", 0, ""), None, None)

    def enter(self, node: Node, frame: FrameType) -> Node:
        """The node for a function that `node` calls for the first time."""
        code, owner, ownership = frame.f_code, type(first_argument(frame)), self.ownership
        is_entry = node is self.root and not code.co_filename.startswith(CANTER)
        is_own = is_entry or owner in ownership.wrappers or ownership.is_own(code.co_filename)
        wrapper = None if owner in ownership.cores else ownership.wrappers.get(owner, node.site.wrapper)
        if node.lines is None and (not is_own or self._is_full(node)):
            found = node
        elif is_own and not self._is_full(node):
            found = Node(Site("own", *_place(code), _name(code), code.co_firstlineno, wrapper), node, {})
        else:
            module = str(frame.f_globals.get("__name__"))
            operands = Operands(on_scalars=int(module.startswith("numpy") and is_on_scalar(frame)))
            found = Node(Site("library", *_place(code), f"{module}.{_name(code)}", 0, wrapper, operands), node, None)
        self._size += found is not node
        node.calls[id(code)] = found
        return found

    def line(self, node: Node, frame: FrameType) -> Node:
        """The node for a line that the call at `node` reaches for the first time."""
        assert node.lines is not None
        site = node.site._replace(line=frame.f_lineno or node.site.line, operands=operands_of(frame))
        node.lines[frame.f_lineno] = found = Node(site, node.parent, node.lines)
        self._size += 1
        return found

    def _is_full(self, node: Node) -> bool:
        """A recursive search would otherwise make a node for every path."""
        return self._size > _MOST_NODES or node.depth > _DEEPEST


def _place(code: CodeType) -> tuple[str, int]:
    return code.co_filename, code.co_firstlineno


def _name(code: CodeType) -> str:
    """A comprehension or a lambda goes by the function that it is in."""
    return ".".join(part for part in code.co_qualname.split(".") if not part.startswith("<")) or code.co_name
