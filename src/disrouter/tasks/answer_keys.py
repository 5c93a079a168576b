"""Which option an answer names: by its letter, its text or its index."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from disrouter.grading import LETTERS

_LETTER = re.compile(r"\(?([A-Za-z])[).]?")
_LABELLED = re.compile(r"\(?([A-Za-z])[).:]\s+(.+)", re.DOTALL)
# A column of whole numbers with a gap in it is saved as 2.0.
_INDEX = re.compile(r"(\d{1,2})(?:\.0)?")
_FIRST_INDEX = {"index0": 0, "index1": 1}
MEANINGS = {
    "text": "an option's text",
    "index0": "an index counted from 0",
    "index1": "an index counted from 1",
}


@dataclass(frozen=True)
class Key:
    """One accepted answer to a multiple-choice question, as a user's file writes it."""

    answer: str
    choices: tuple[str, ...]
    labels: tuple[str, ...] = ()  # The row's own names for its options, if it has any.

    def letter(self, reading: str) -> str:
        if len(letters := self.readings(reading)) > 1:
            raise ValueError(
                f"the answer {self.answer!r} could be option {' or '.join(sorted(letters))}. Put "
                f"its letter in brackets, as in ({min(letters)})."
            )
        if not letters:
            raise ValueError(
                f"the answer {self.answer!r} is no option. Give an option's letter, or "
                f"{MEANINGS[reading]}."
            )
        return letters.pop()

    def readings(self, reading: str) -> set[str]:
        """The letters of all the options that the answer could name, when read in this way."""
        answer, options = self.answer, dict(zip(LETTERS, self.choices, strict=False))
        if answer in self.labels[: len(options)]:
            return {LETTERS[self.labels.index(answer)]}
        if reading in _FIRST_INDEX and (index := _INDEX.fullmatch(answer)):
            place = int(index[1]) - _FIRST_INDEX[reading]
            return {LETTERS[place]} if 0 <= place < len(options) else set()
        letters = {letter for letter, option in options.items() if option == answer} or {
            letter for letter, option in options.items() if option.casefold() == answer.casefold()
        }
        if (alone := _LETTER.fullmatch(answer)) and alone[1].upper() in options:
            letters.add(alone[1].upper())
        if (both := _LABELLED.fullmatch(answer)) and options.get(both[1].upper()) == both[2]:
            letters.add(both[1].upper())
        return letters


def possible_readings(keys: Sequence[Key]) -> tuple[list[str], int]:
    """The `MEANINGS` that fit a file's answers, and the index of a key on which they disagree."""
    unclear = {
        position: key
        for position, key in enumerate(keys)
        if key.answer not in key.labels and not _LETTER.fullmatch(key.answer)
    }
    if not unclear or not all(_INDEX.fullmatch(key.answer) for key in unclear.values()):
        return ["text"], 0
    letters = {way: [key.readings(way) for key in unclear.values()] for way in MEANINGS}
    fitting = [way for way in _FIRST_INDEX if all(letters[way])]
    # If most answers are an option's text, the rest may be typos.
    if not fitting or 2 * sum(map(bool, letters["text"])) >= len(unclear):
        fitting.insert(0, "text")
    for row, position in enumerate(unclear):
        if len({frozenset(letters[way][row]) for way in fitting}) > 1:
            return fitting, position
    return fitting[:1], 0
