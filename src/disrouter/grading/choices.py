"""Option answers: a letter, or the option's own text."""

import re
import string
from collections.abc import Sequence

from disrouter.grading.markers import declines, first_line, is_rejection, stated_answers

LETTERS = string.ascii_uppercase
_LETTERS_WITHOUT_OPTIONS = 8

_ALONE = re.compile(r"\W*(?:option |choice )?\W*([a-z])\W*", re.IGNORECASE)
_LEADING = re.compile(r"[\W_]*(?:(?i:option|choice) \W*)?([A-Z])(?![\w'’-]|\.\w)")
_MENTION = re.compile(r"(?<![\w'’°/[-])(?<!\w\.)([A-Z])(?![\w'’^-]|\.\w)|\(([a-z])\)")
_SEVERAL = re.compile(
    r"\W*(?:(?i:both|either|options?) )*\(?[A-Z][).]?\s*(?:,|/|&|,? or|,? and)\s*"
    r"(?:(?i:option) )?\(?[A-Z](?![\w'’]|(?<=[AI]) (?!or\b|and\b|are\b)[a-z])"
)
_ALTERNATIVE = re.compile(r"\W*[A-Z][.)] [^.]* or \(?[A-Z][.)] ")
_LISTED = re.compile(r"^\W*([A-Z])[.):]\s*(.*)$", re.MULTILINE)
# "A" and "I" are also words. Followed by one of these, they are option letters.
_AS_LETTER = r"(?:is|or|and|because|since|as|seems|would|was|are)\b"
_AS_WORD = re.compile(rf"A +(?!{_AS_LETTER})[\w\"']|I +(?!is\b|or\b|and\b)\w")
_SENTENCE_END = re.compile(r"\n|(?<=\w\w[.!?])\s+|\.\s+(?=So\b|Thus|Hence|Therefore)")
_NONE_OF_THEM = re.compile(r"\bnone of (?:the|these)\b", re.IGNORECASE)


def extract_choice(response: str, choices: Sequence[str]) -> str | None:
    letters = LETTERS[: len(choices) or _LETTERS_WITHOUT_OPTIONS]
    if whole := _whole(response.strip(), letters, choices):
        return whole
    for stated in stated_answers(response):
        if answer := _whole(stated, letters, choices):
            return answer
        if _SEVERAL.match(stated) or is_rejection(stated) or _NONE_OF_THEM.match(stated):
            return None
        if answer := _opening(stated, letters, choices) or _only_one(stated, letters, choices):
            return answer
    opening = first_line(response)
    if is_rejection(response) or _SEVERAL.match(opening) or _ALTERNATIVE.match(opening):
        return None
    if not _opens_a_list(response, letters) and (answer := _opening(opening, letters, choices)):
        return answer
    if declines(response):
        # Its explanation may well use an option's words without choosing it.
        return _only_one(response, letters, ())
    closing = _SENTENCE_END.split(response.strip())[-1]
    concluded = None if _LISTED.match(closing) else _only_one(closing, letters, choices)
    return _only_one(response, letters, choices) or concluded


def _words(text: str) -> str:
    return " ".join(re.findall(r"(?<!\w)-?\d+(?:[.,/]\d+)*|\w+|[+<>=%]", text.lower()))


def _whole(text: str, letters: str, choices: Sequence[str]) -> str | None:
    """The option that `text` is, as a lone letter or in the option's own words."""
    if (alone := _ALONE.fullmatch(text)) and alone.group(1).upper() in letters:
        return alone.group(1).upper()
    for form in (str.strip, _words):
        wanted = form(text)
        same = [a for a, choice in zip(letters, choices, strict=False) if form(choice) == wanted]
        if wanted and len(same) == 1:
            return same[0]
    return None


def _opening(line: str, letters: str, choices: Sequence[str]) -> str | None:
    if whole := _whole(line, letters, choices):
        return whole
    leading = _LEADING.match(line)
    if not leading or leading.group(1) not in letters or _AS_WORD.match(line, leading.start(1)):
        return None
    ruled_out = re.match(r"\W*is(?: not|n't| wrong| incorrect)", line[leading.end() :])
    return None if ruled_out else leading.group(1)


def _opens_a_list(response: str, letters: str) -> bool:
    """Whether the response starts by going through the options, rather than by choosing one."""
    listed = [letter for letter, _ in _LISTED.findall(response) if letter in letters]
    inline = re.findall(r"(?<!\S)\(?([A-Z])[).] ", first_line(response))
    if inline[: len(letters)] == list(letters) or inline[:3] == ["A", "B", "C"]:
        return True
    return bool(_LISTED.match(first_line(response))) and listed[:2] == ["A", "B"]


def _only_one(text: str, letters: str, choices: Sequence[str]) -> str | None:
    """The single option that `text` names, by letter or else by its words."""
    named = {
        (mention.group(1) or mention.group(2)).upper()
        for mention in _MENTION.finditer(text)
        if not _AS_WORD.match(text, mention.start())
    } & set(letters)
    if not named:
        words = f" {_words(text)} "
        quoted = {
            letter: phrase
            for letter, choice in zip(letters, choices, strict=False)
            if (phrase := f" {_words(choice)} ").strip() and phrase in words
        }
        # "dark blue" also contains the option "blue".
        named = {
            letter
            for letter, phrase in quoted.items()
            if not any(phrase != other and phrase in other for other in quoted.values())
        }
    return named.pop() if len(named) == 1 else None
