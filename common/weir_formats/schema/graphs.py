"""How deep a recursive walk of a graph can go."""

from collections.abc import Callable, Iterable, Mapping


def longest_chain(leads_to: Mapping[str, Iterable[str]], weight: Callable[[str], int]) -> int:
    """A bound on the weight of a path that meets no node twice. Nodes that reach one another all count.

    Kosaraju's algorithm finds those groups, each after all that lead to it.
    """
    sources: dict[str, list[str]] = {node: [] for node in leads_to}
    for node, targets in leads_to.items():
        for target in targets:
            sources[target].append(node)
    chains: dict[str, int] = {}
    grouped: set[str] = set()
    for node in reversed(_finished(leads_to, leads_to, set())):
        group = _finished([node], sources, grouped)
        before = max((chains.get(source, 0) for each in group for source in sources[each]), default=0)
        chains |= dict.fromkeys(group, before + sum(map(weight, group)))
    return max(chains.values(), default=0)


def _finished(starts: Iterable[str], leads_to: Mapping[str, Iterable[str]], seen: set[str]) -> list[str]:
    """The nodes not yet seen, in the order in which a depth-first search leaves them."""
    order = []
    stack = [("", iter(starts))]
    while stack:
        if (target := next((each for each in stack[-1][1] if each not in seen), None)) is None:
            order.append(stack.pop()[0])
        else:
            seen.add(target)
            stack.append((target, iter(leads_to[target])))
    return order[:-1]
