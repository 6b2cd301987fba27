"""The words around the picture of the gradients."""

from __future__ import annotations

from ipy_inplace.display.picture import Picture, Row
from ipy_inplace.display.wording.prose import counted


def summary(picture: Picture) -> str:
    """Return the line that stays in view when the picture is folded."""
    size = f"{counted(picture.parameters, 'parameter')}, {counted(picture.total_steps, 'step')}"
    return " · ".join([size, *(f"{count:,} {state}" for state, count in picture.troubles.items())])


def troubles(row: Row, picture: Picture) -> list[tuple[str, str]]:
    """Return each bad state of a row, and how often it was seen if not in every step."""
    return [
        (state, "" if steps == picture.kept_steps else f"{steps} of {picture.kept_steps} steps")
        for state, steps in row.troubles.items()
    ]


def notice(picture: Picture) -> str:
    """Return what the picture leaves out or puts together, or an empty string."""
    said = []
    if picture.kept_steps < picture.total_steps:
        said.append(f"Thinned to {picture.kept_steps:,} of {picture.total_steps:,} steps.")
    if picture.merges_steps:
        said.append(f"The steps are grouped into {len(picture.columns)} columns.")
    if picture.is_grouped:
        said.append(
            f"The parameters are grouped by module into {counted(len(picture.rows), 'row')}; "
            "only those with the same states share one."
        )
    if picture.merges_steps or picture.is_grouped:
        said.append("A group shows its worst state, with the largest values in that state.")
    return " ".join(said)
