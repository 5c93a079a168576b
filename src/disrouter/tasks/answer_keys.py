"""Which option an answer names: by its letter, its text or its index."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from disrouter.grading import LETTERS
from disrouter.tasks.options import Options
from disrouter.tasks.yes_or_no import synonyms

_LETTER = re.compile(r"\(?([A-Za-z])\)?\.?")
_LABELLED = re.compile(r"\(?([A-Za-z])[).:]\s*(.+)", re.DOTALL)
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
    options: Options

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
        answer, options = self.answer, dict(zip(LETTERS, self.options.texts, strict=False))
        for names in (self.options.labels[: len(options)], self.options.written):
            if answer in names:
                return {LETTERS[names.index(answer)]}
        if reading in _FIRST_INDEX and (index := _INDEX.fullmatch(answer)):
            place = int(index[1]) - _FIRST_INDEX[reading]
            return {LETTERS[place]} if 0 <= place < len(options) else set()
        letters = {letter for letter, option in options.items() if option == answer} or {
            letter for letter, option in options.items() if option.casefold() == answer.casefold()
        }
        if (letter := self._placed(bare_letter(answer))) in options:
            letters.add(letter)
        if (both := _LABELLED.fullmatch(answer)) and (
            options.get(letter := self._placed(both[1].upper())) == both[2]
        ):
            letters.add(letter)
        return letters or {own for own, text in options.items() if text.lower() in synonyms(answer)}

    def _placed(self, letter: str) -> str:
        """The prompt's letter for one of the row's own, which may be in another order."""
        own = [label.upper() for label in self.options.labels[: len(self.options.texts)]]
        return LETTERS[own.index(letter)] if letter and letter in own else letter


def bare_letter(answer: str) -> str:
    """The capital in an answer such as b or (B); empty if the answer is not just a letter."""
    return found[1].upper() if (found := _LETTER.fullmatch(answer)) else ""


def names_any(answer: str, options: Options, letters: Sequence[str]) -> bool:
    """Whether the answer names one of those options, in any of the `MEANINGS`."""
    return any(Key(answer, options).readings(way) & set(letters) for way in MEANINGS)


def possible_readings(keys: Sequence[Key]) -> tuple[list[str], int]:
    """The `MEANINGS` that fit a file's answers, and the index of a key on which they disagree."""
    unclear = {
        position: key
        for position, key in enumerate(keys)
        if key.answer not in key.options.labels and not _LETTER.fullmatch(key.answer)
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
