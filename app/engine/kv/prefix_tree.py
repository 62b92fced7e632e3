"""A radix tree that mirrors the KV cache: one entry for each cell, however many slots share it."""

from collections.abc import Iterable, Iterator

_STRIDE = 128


def common_length(a: list[int], b: list[int], b_start: int = 0) -> int:
    """How many leading tokens `a` has in common with `b[b_start:]`."""
    limit = min(len(a), len(b) - b_start)
    done = 0
    # Comparing slices runs at C speed; only the stride that differs is walked.
    while done + _STRIDE <= limit and (
        a[done : done + _STRIDE] == b[b_start + done : b_start + done + _STRIDE]
    ):
        done += _STRIDE
    while done < limit and a[done] == b[b_start + done]:
        done += 1
    return done


class _Node:
    """A run of cells with the same owners. Siblings may repeat tokens that were computed twice."""

    __slots__ = ("children", "owners", "parent", "start", "tokens")

    def __init__(self, parent: "_Node | None", tokens: list[int], owners: set[int]) -> None:
        self.parent = parent
        self.start: int = parent.end if parent else 0
        self.tokens = tokens
        self.owners = owners
        self.children: list[_Node] = []

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def path(self) -> Iterator["_Node"]:
        """This node and its ancestors, deepest first."""
        node: _Node | None = self
        while node:
            yield node
            node = node.parent


class PrefixTree:
    """Finds shared prefixes, and counts the cells in use, which llama.cpp does not report.

    Each slot owns the path from its namespace's empty root to the end of one node.
    """

    def __init__(self) -> None:
        self.cells = 0
        self._roots: dict[str, _Node] = {}
        self._tips: dict[int, _Node] = {}
        self._namespaces: dict[int, str] = {}

    def open(self, slot: int, namespace: str) -> None:
        root = self._roots.setdefault(namespace, _Node(None, [], set()))
        root.owners.add(slot)
        self._tips[slot] = root
        self._namespaces[slot] = namespace

    def close(self, slot: int) -> None:
        self.rewind(slot, 0)
        root = self._tips.pop(slot)
        namespace = self._namespaces.pop(slot)
        root.owners.remove(slot)
        if not root.owners:
            del self._roots[namespace]

    def extend(self, slot: int, tokens: list[int]) -> None:
        tip = self._tips[slot]
        self.cells += len(tokens)
        if tip.parent and len(tip.owners) == 1:
            tip.tokens += tokens
        else:
            child = self._tips[slot] = _Node(tip, list(tokens), {slot})
            tip.children.append(child)

    def share(self, source: int, target: int, length: int) -> None:
        """Make the empty `target` an owner of the source's first `length` cells."""
        tip = self._tips[target] = self._node_ending_at(source, length)
        for node in tip.path():
            node.owners.add(target)

    def rewind(self, slot: int, length: int) -> None:
        kept = self._node_ending_at(slot, length)
        node, self._tips[slot] = self._tips[slot], kept
        while node is not kept:
            parent = node.parent
            assert parent
            node.owners.remove(slot)
            if node.owners:
                self._merge_into_child(node)
            else:
                parent.children.remove(node)
                self.cells -= len(node.tokens)
            node = parent

    def matches(self, namespace: str, tokens: list[int]) -> dict[int, int]:
        """For each slot in the namespace, how many of its leading tokens equal these."""
        common: dict[int, int] = {}
        root = self._roots.get(namespace)
        pending = list(root.children) if root else []
        while pending:
            node = pending.pop()
            if node.start < len(tokens) and node.tokens[0] == tokens[node.start]:
                end = node.start + common_length(node.tokens, tokens, node.start)
                common.update(dict.fromkeys(node.owners, end))
                if end == node.end:
                    pending += node.children
        return common

    def length(self, slot: int) -> int:
        return self._tips[slot].end

    def namespace(self, slot: int) -> str:
        return self._namespaces[slot]

    def tokens(self, slot: int) -> list[int]:
        tokens: list[int] = []
        for node in reversed(list(self._tips[slot].path())):
            tokens += node.tokens
        return tokens

    def holders(self, slot: int) -> set[int]:
        """The other slots that hold every cell of this one."""
        return self._tips[slot].owners - {slot}

    def private_cells(self, slot: int) -> int:
        return sum(len(node.tokens) for node in self._tips[slot].path() if len(node.owners) == 1)

    def cells_of(self, slots: Iterable[int]) -> int:
        """The cells that these slots hold between them."""
        seen: set[_Node] = set()
        cells = 0
        for slot in slots:
            node: _Node | None = self._tips[slot]
            while node and node not in seen:
                seen.add(node)
                cells += len(node.tokens)
                node = node.parent
        return cells

    def _node_ending_at(self, slot: int, length: int) -> _Node:
        node = self._tips[slot]
        while node.parent and node.start >= length:
            node = node.parent
        if node.end == length:
            return node
        # The node keeps its tail, so that the tips which point at it stay right.
        parent, cut = node.parent, length - node.start
        assert parent
        head = _Node(parent, node.tokens[:cut], set(node.owners))
        parent.children[parent.children.index(node)] = head
        head.children.append(node)
        node.parent, node.start, node.tokens = head, length, node.tokens[cut:]
        return head

    @staticmethod
    def _merge_into_child(node: _Node) -> None:
        """Undo a split that no longer separates owners, which bounds the tree by the slots."""
        if len(node.children) == 1 and node.children[0].owners == node.owners:
            child, parent = node.children[0], node.parent
            assert parent
            parent.children[parent.children.index(node)] = child
            child.parent, child.start, child.tokens = parent, node.start, node.tokens + child.tokens
