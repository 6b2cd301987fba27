"""Small tools for sentences. In prose, code stands between backticks."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence


def quoted(code: str) -> str:
    """`code` as it stands in prose: on one line, fenced by more backticks than it contains."""
    code = re.sub(r"\s*[\r\n]\s*", " ", code)
    longest = max(map(len, re.findall("`+", code)), default=0)
    fence, pad = "`" * (longest + 1), " " if longest else ""
    return f"{fence}{pad}{code}{pad}{fence}"


def prose_parts(prose: str) -> Iterator[tuple[str, bool]]:
    """The pieces of a sentence, each with whether it is code."""
    position = 0
    for match in re.finditer(r"(?<!`)(`+)(?!`)(.+?)(?<!`)\1(?!`)", prose):
        yield prose[position : match.start()], False
        yield match[2].strip(" ") if len(match[1]) > 1 else match[2], True
        position = match.end()
    yield prose[position:], False


_MOST_LISTED = 6


def listing(items: Sequence[str], joint: str = "and") -> str:
    """`a, b and c`, with a count in place of a long tail."""
    shown = list(items[:_MOST_LISTED])
    if rest := len(items) - len(shown):
        shown.append(f"{rest:,} more")
    return f" {joint} ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def some_names(names: Sequence[str]) -> str:
    """Up to three pieces of code; of more, two and a count."""
    shown = [*map(quoted, names)]
    return listing(shown if len(shown) <= 3 else [*shown[:2], f"{len(shown) - 2:,} more"])


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
