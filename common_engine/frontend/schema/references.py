"""Finds what a `$ref` refers to, and the place of each part of a schema."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

_ROOT_URI = "https://schema.invalid/root"  # It is never fetched. It only gives relative ids a base.


def follow_pointer(value: Any, pointer: str) -> Any:
    """Returns the part of a value that a JSON pointer names, as it is written after a `#`, or None if there is none."""
    try:
        for step in unquote(pointer).split("/")[1:]:
            value = value[int(step) if isinstance(value, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return value


class References:
    """An index of one schema, whose parts are known by identity."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._targets: dict[str, Any] = {_ROOT_URI: root}
        self._bases: dict[int, str] = {}
        self._parents: dict[int, tuple[Any, str | int]] = {}
        self._index(root, _ROOT_URI)

    def place(self, schema: Any, keyword: str) -> str:
        """Returns the JSON pointer to a keyword, such as `#/properties/tags/uniqueItems`."""
        steps: list[str | int] = [keyword]
        while id(schema) in self._parents:
            schema, step = self._parents[id(schema)]
            steps.append(step)
        return "#/" + "/".join(str(step).replace("~", "~0").replace("/", "~1") for step in reversed(steps))

    def target(self, schema: dict[str, Any]) -> dict[str, Any] | bool | None:
        """Returns what the schema's `$ref` refers to, or None if that is not a part of the root."""
        try:
            uri, fragment = urldefrag(urljoin(self._bases[id(schema)], schema["$ref"]))
        except (LookupError, TypeError, ValueError):
            return None
        if fragment and not fragment.startswith("/"):
            found = self._targets.get(f"{uri}#{fragment}")
        else:
            found = follow_pointer(self._targets.get(uri), fragment)
        return found if isinstance(found, dict | bool) else None

    def in_place(self, schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yields the schema, and all that apply to the same value through `$ref`, `allOf`, `anyOf` and `oneOf`."""
        seen = set()
        pending: list[Any] = [schema]
        while pending:
            part = pending.pop()
            if not isinstance(part, dict) or id(part) in seen:
                continue
            seen.add(id(part))
            yield part
            if "$ref" in part:
                pending.append(self.target(part))
            for keyword in ("allOf", "anyOf", "oneOf"):
                if isinstance(part.get(keyword), list):
                    pending += part[keyword]

    def _index(self, node: dict[str, Any] | list[Any], base: str) -> None:
        if isinstance(node, dict):
            base = self._add_names(node, base)
            self._bases[id(node)] = base
        for step, child in node.items() if isinstance(node, dict) else enumerate(node):
            if isinstance(child, dict | list):
                self._parents[id(child)] = (node, step)
                self._index(child, base)

    def _add_names(self, node: dict[str, Any], base: str) -> str:
        """Records the node under its `$id` and `$anchor`, and returns the base of the references in it."""
        if isinstance(node.get("$id"), str):
            try:
                uri = urljoin(base, node["$id"])
            except ValueError:
                return base
            self._targets.setdefault(uri.removesuffix("#"), node)
            base = urldefrag(uri).url
        if isinstance(node.get("$anchor"), str):
            self._targets.setdefault(f"{base}#{node['$anchor']}", node)
        return base
