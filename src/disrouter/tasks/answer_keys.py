"""Which option an answer names: by its letter, its text or its index."""

import re
from collections.abc import Mapping, Sequence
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
        """The letter of the one option that the answer names, when read in this way."""
        letters = self.readings(reading)
        if len(letters) > 1:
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
        answer = self.answer
        options = dict(zip(LETTERS, self.options.texts, strict=False))
        for names in (self.options.labels[: len(options)], self.options.written):
            if answer in names:
                return {LETTERS[names.index(answer)]}

        index = _INDEX.fullmatch(answer)
        if index and reading in _FIRST_INDEX:
            place = int(index[1]) - _FIRST_INDEX[reading]
            if 0 <= place < len(options):
                return {LETTERS[place]}
            return set()

        letters = self._letters_by_text(options) | self._letters_by_label(options)
        if letters:
            return letters
        return {letter for letter, text in options.items() if text.lower() in synonyms(answer)}

    def _letters_by_text(self, options: Mapping[str, str]) -> set[str]:
        """The options that the answer equals, or else those that it equals in another case."""
        letters = {letter for letter, text in options.items() if text == self.answer}
        if letters:
            return letters
        folded = self.answer.casefold()
        return {letter for letter, text in options.items() if text.casefold() == folded}

    def _letters_by_label(self, options: Mapping[str, str]) -> set[str]:
        """The options that the answer names as "B" or as "B. granite"."""
        letters = set()
        letter = self._prompt_letter(bare_letter(self.answer))
        if letter in options:
            letters.add(letter)
        labelled = _LABELLED.fullmatch(self.answer)
        if labelled:
            letter = self._prompt_letter(labelled[1].upper())
            if options.get(letter) == labelled[2]:
                letters.add(letter)
        return letters

    def _prompt_letter(self, letter: str) -> str:
        """The prompt's letter for one of the row's labels, which may be in another order."""
        labels = [label.upper() for label in self.options.labels[: len(self.options.texts)]]
        if letter and letter in labels:
            return LETTERS[labels.index(letter)]
        return letter


def bare_letter(answer: str) -> str:
    """The capital in an answer such as b or (B); empty if the answer is not just a letter."""
    found = _LETTER.fullmatch(answer)
    if not found:
        return ""
    return found[1].upper()


def names_any(answer: str, options: Options, letters: Sequence[str]) -> bool:
    """Whether the answer names one of those options, in any of the `MEANINGS`."""
    key = Key(answer, options)
    return any(key.readings(reading) & set(letters) for reading in MEANINGS)


def possible_readings(keys: Sequence[Key]) -> tuple[list[str], int]:
    """The `MEANINGS` that fit a file's answers, and the index of a key on which they disagree."""
    unclear = {}
    for position, key in enumerate(keys):
        if key.answer not in key.options.labels and not _LETTER.fullmatch(key.answer):
            unclear[position] = key
    if not unclear or not all(_INDEX.fullmatch(key.answer) for key in unclear.values()):
        return ["text"], 0

    # For each reading, the letters that each unclear key would name.
    letters = {}
    for reading in MEANINGS:
        letters[reading] = [key.readings(reading) for key in unclear.values()]
    fitting = [reading for reading in _FIRST_INDEX if all(letters[reading])]
    # If most answers are an option's text, the rest may be typos.
    found_as_text = sum(bool(named) for named in letters["text"])
    if not fitting or 2 * found_as_text >= len(unclear):
        fitting.insert(0, "text")

    for row, position in enumerate(unclear):
        named_by_each = {frozenset(letters[reading][row]) for reading in fitting}
        if len(named_by_each) > 1:
            return fitting, position
    return fitting[:1], 0
