"""Python source as HTML, coloured by Pygments' classes, with one span marked."""

from __future__ import annotations

from markupsafe import Markup
from pygments.lexers.python import PythonLexer
from pygments.token import STANDARD_TYPES, Token

_LEXER = PythonLexer()
# IPython's `%` and `!` lines are errors to this lexer.
_UNCOLOURED = (Token.Name, Token.Text, Token.Text.Whitespace, Token.Punctuation, Token.Error)


def highlight(parts: tuple[str, str, str], mark_style: str) -> Markup:
    """The code is read whole, so that a span may begin or end inside a token."""
    code = "".join(parts)
    tokens = list(_LEXER.get_tokens_unprocessed(code))

    def coloured(start: int, end: int) -> Markup:
        html = Markup()
        for position, token, text in tokens:
            if piece := text[max(start - position, 0) : max(end - position, 0)]:
                name = None if token in _UNCOLOURED else STANDARD_TYPES.get(token)
                html += Markup('<span class="{}">{}</span>').format(name, piece) if name else piece
        return html

    start, end = len(parts[0]), len(parts[0]) + len(parts[1])
    marked = coloured(start, end)
    if marked and mark_style:
        marked = Markup('<span class="ipi-span" style="{}">{}</span>').format(mark_style, marked)
    return coloured(0, start) + marked + coloured(end, len(code))
