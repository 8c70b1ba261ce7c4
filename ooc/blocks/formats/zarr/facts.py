"""What ooc records about its own stores, under the attribute "ooc" of their metadata."""

from collections.abc import Mapping
from typing import Any

FORMAT = 1


def own_attributes(write_id: str, facts: Mapping[str, Any]) -> dict[str, Any]:
    return {"ooc": {"format": FORMAT, "id": write_id, **facts}}


def own_facts(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """The attribute "ooc" of v3 metadata; empty if someone else wrote the store."""
    found = fields.get("attributes")
    facts = found.get("ooc") if isinstance(found, dict) else None
    return facts if isinstance(facts, dict) else {}


def check_format(facts: Mapping[str, Any], name: str) -> None:
    if facts.get("format", FORMAT) != FORMAT:
        raise ValueError(
            f"{name} is in ooc's format {facts['format']!r}, and this release reads format {FORMAT}. "
            "Upgrade to a newer ooc."
        )


def saved_tree(fields: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The facts about a group that `save` or a recorder wrote; None for anything else."""
    facts = own_facts(fields)
    return facts if fields.get("node_type") == "group" and "tree" in facts else None


def members_of(tree: Any) -> set[str]:
    """The names of the arrays in the description of a saved tree."""
    names, stack = set(), [tree]
    while stack:
        part = stack.pop()
        if isinstance(part, list):
            stack.extend(part)
        elif isinstance(part, dict):
            stack.extend(part.values())
            if isinstance(part.get("array"), str):
                names.add(part["array"])
    return names
