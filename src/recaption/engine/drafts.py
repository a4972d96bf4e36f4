"""Prompt-lookup drafts: a rewrite copies from its source, so what followed the last few tokens may again."""

from array import array

_DRAFT_LENGTHS = {4: 7, 3: 5, 2: 4, 1: 2}
"""By the length of the match. A longer match is likelier to go on."""
_REACH = 4096


def look_up(tokens: list[int], most: int) -> list[int]:
    """What followed the latest earlier occurrence of the longest ending that has one."""
    recent = array("i", tokens[-_REACH:])
    text, width = recent.tobytes(), recent.itemsize
    for matched, length in _DRAFT_LENGTHS.items():
        ending = text[-matched * width :]
        at = text.rfind(ending, 0, len(text) - width)
        while at > 0 and at % width:  # The bytes of neighbouring tokens can spell another.
            at = text.rfind(ending, 0, at + len(ending) - 1)
        if at >= 0:
            start = at // width + matched
            return recent[start : start + min(length, most)].tolist()
    return []
