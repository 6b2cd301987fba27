"""Put a finding into words: its cause's sentences, and those on what else was seen."""

from __future__ import annotations

from dataclasses import replace

from ipy_inplace.core.records import Finding

# These register the sentences of their causes.
from ipy_inplace.display.wording import gradients, nonfinite, refused, training  # noqa: F401
from ipy_inplace.display.wording.causes import at, wording
from ipy_inplace.display.wording.prose import quoted


def explained(finding: Finding) -> Finding:
    """Return the finding with its sentences."""
    words = wording(finding.cause, finding)
    sentences: list[str | None] = [words.why, _reset(finding)]
    if module := finding.in_eval_mode and quoted(finding.in_eval_mode):
        words = words._replace(headline=f"{module} is trained in eval mode, so {words.headline}")
        sentences.insert(0, "This write runs only in eval mode, which `train()` ends.")
    if finding.cause.spoils_save:
        sentences += [_sharing(finding), _extent(finding)]
    if finding.held_by:
        sentences.append(f"A backward through {quoted(finding.held_by)} will fail.")
    return replace(
        finding,
        headline=_capitalised(words.headline),
        why=" ".join(map(_capitalised, filter(None, sentences))),
        page=f"docs/causes/{words.page}.md",
    )


def _sharing(finding: Finding) -> str | None:
    for link in finding.links:
        if link.name and link.base and link.base != link.name:
            tie = "another name for" if link.operation == "alias" else "a view of"
            tie = "are views of" if ", " in link.name else f"is {tie}"
            return f"{quoted(link.name)} {tie} {quoted(link.base)}, not a copy."
    return None


def _reset(finding: Finding) -> str | None:
    if (reset := finding.reset) is None:
        return None
    return f"{at(reset)} resets the values of that state, but keeps its graph."


def _extent(finding: Finding) -> str | None:
    if finding.cause.is_silent or finding.elements_changed is None:
        return None
    if finding.elements_changed:
        return "The saved elements really changed."
    return (
        "The saved elements did not change, but a tensor and its views share one version counter, "
        "so any write to it counts."
    )


def _capitalised(sentence: str) -> str:
    return sentence[:1].upper() + sentence[1:]
