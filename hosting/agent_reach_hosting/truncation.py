"""Whether a settings file that is valid may still be only the first part of one."""

import yaml


def ends_in_mid_line(content: bytes, before: bytes) -> bool:
    """Half of a URL, a path or a secret is valid too."""
    last, lines = content.rpartition(b"\n")[2], before.splitlines()
    is_unended = bool(last.strip()) and before.endswith(b"\n") and last not in lines
    return is_unended and any(line.startswith(last) for line in lines)


def ends_in_mid_entry(content: bytes, before: bytes) -> bool:
    """Its last entry lacks its end: perhaps an approval, a `may_use`, a `redact` or a flow's step.

    Whole entries that are missing are another matter, for they allow nothing.
    """
    try:
        new, old = (_first_document(each) for each in (content, before))
    except (yaml.YAMLError, RecursionError):
        return False
    if new is None or old is None:
        return False
    is_in_entry, seen = False, set[yaml.Node]()
    while (children := _children(new)) and (last := list(children)[-1]) in (
        known := _children(old)
    ):
        names = list(known)
        if is_in_entry and any(each not in children for each in names[names.index(last) + 1 :]):
            return True
        if children[last] in seen:
            break  # an alias that leads in a circle
        seen.add(new)
        is_in_entry |= isinstance(new, yaml.SequenceNode)
        new, old = children[last], known[last]
    is_emptied = not children and bool(_children(old)) and new.value == ""
    return is_in_entry and (is_emptied or _has_lost_lines(new, old))


def _has_lost_lines(new: yaml.Node, old: yaml.Node) -> bool:
    """The first line of a condition is often a laxer one."""
    if not (isinstance(new, yaml.ScalarNode) and isinstance(old, yaml.ScalarNode)):
        return False
    text, before = new.value.strip(), old.value.strip()
    return old.end_mark.line > old.start_mark.line and text != before and before.startswith(text)


def _first_document(content: bytes) -> yaml.Node | None:
    """A closing `---` begins a second, empty one."""
    return next(yaml.compose_all(content, yaml.SafeLoader), None)


def _children(node: yaml.Node | None) -> dict[object, yaml.Node]:
    """By key; in a list, by `id` or else by position."""
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): value for key, value in node.value}
    items = node.value if isinstance(node, yaml.SequenceNode) else []
    ids = (
        _children(each).get("id") if isinstance(each, yaml.MappingNode) else None for each in items
    )
    return {
        str(name.value) if name else position: each
        for position, (name, each) in enumerate(zip(ids, items, strict=True))
    }
