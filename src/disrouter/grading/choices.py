"""Multiple-choice answers, given as a letter or as the option's own text."""

import re
import string
from collections.abc import Sequence
from functools import lru_cache

from disrouter.grading.markers import declines, first_line, is_rejection, stated_answers
from disrouter.grading.markup import plain, typed

LETTERS = string.ascii_uppercase
_LETTERS_WITHOUT_OPTIONS = 8

_ALONE = re.compile(r"\W*+(?:(?:option|choice) \W*)?([a-z])\W*", re.IGNORECASE)
_LEADING = re.compile(r"[\W_]*(?:(?i:option|choice) \W*)?([A-Z])(?![\w'-]|\.\w)")
_MENTION = re.compile(r"(?<![A-Za-z\d_'°/[-])(?<!\w\.)([A-Z])(?![A-Za-z\d_'^-]|\.\w)|\(([a-z])\)")
_SEVERAL = re.compile(
    r"\W*(?:(?i:both|either|options?) )*\(?[A-Z][).]?\s*(?:,|/|&|,? or|,? and)\s*"
    r"(?:(?i:option) )?\(?[A-Z](?![\w']|(?<=[AI]) (?!or\b|and\b|are\b)[a-z])"
)
_ALTERNATIVE = re.compile(r"\W*[A-Z][.)] [^.]* or \(?[A-Z][.)] ")
_LISTED = re.compile(r"^\W*([A-Z])[.):]\s*(.*)$", re.MULTILINE)
# "A" and "I" are also words. Followed by one of these, they are option letters.
_AS_LETTER = r"(?:is|or|and|because|since|as|seems|would|was|are)\b"
_AS_WORD = re.compile(rf"A +(?!{_AS_LETTER})[\w\"']|I +(?!(?:is|or|and|because|since|as)\b)\w")
_SENTENCE_END = re.compile(r"\n|(?<=\w\w[.!?])\s+|\.\s+(?=So\b|Thus|Hence|Therefore)")
_NONE_OF_THEM = re.compile(r"\bnone of (?:the|these)\b", re.IGNORECASE)
_LETTERED = re.compile(r"\(?([a-z])[.)] +(.+)")
_OPTION = r"(?:(?i:option|choice) )?\(?(?<![\w'])([A-Z])(?![\w'])\)?"
_CHOSEN = re.compile(
    rf"(?i:\b(?:choose|pick|select|go(?:ing)? with|opt for|leav(?:es|ing)(?: us with| only)?"
    rf"|must be|choice is) ){_OPTION}"
    rf"|{_OPTION}(?:[.,:]? \(?[^.,\n()]{{1,40}}?[,)]?)?? (?:is|seems|must be|would be) "
    r"(?:therefore |thus |clearly )?(?:the )?(?:only |most )?(?:correct|right|best|answer)\b"
)
_NOT_CHOSEN = re.compile(r"(?:n't|\bnot|\bnor|\bif)\W*$|\b(?i:none of|neither)\b[^.;\n]*$")
_RULES_OUT = re.compile(
    r"n't\b|\b(?:not|cannot|no|neither|nor|wrong|incorrect|false|out|eliminated?|fails|unlikely)\b"
)
_CLAUSE_END = re.compile(
    r"\n|(?<=[\w)][.!?;])(?<!^[A-Z]\.)\s+|,? \b(?:but|while|whereas|so)\b", re.MULTILINE
)


def extract_choice(response: str, choices: Sequence[str]) -> str | None:
    letters = LETTERS[: len(choices) or _LETTERS_WITHOUT_OPTIONS]
    choices = [typed(choice) for choice in choices]
    if len(response) < max([40, *map(len, choices)]) + 10:
        # The raw text comes first, since an option may itself hold stars or dollars.
        for text in (response, plain(response)):
            if whole := _exact_option(text, letters, choices):
                return whole
    for marked in stated_answers(response):
        stated = plain(marked)
        for text in (stated, marked):
            if whole := _exact_option(text, letters, choices):
                return whole
        if _SEVERAL.match(stated) or is_rejection(stated) or _NONE_OF_THEM.match(stated):
            return None
        if answer := _leading(stated, letters, choices) or _sole_mention(stated, letters, choices):
            return answer
    return _unmarked_choice(plain(response), letters, choices)


def _unmarked_choice(response: str, letters: str, choices: Sequence[str]) -> str | None:
    """The option chosen by a response that has no marker such as "Answer:"."""
    opening = first_line(response)
    if is_rejection(response) or _SEVERAL.match(opening) or _ALTERNATIVE.match(opening):
        return None
    opened = None if _opens_a_list(response, letters) else _leading(opening, letters, choices)
    # "B is a rock" may start a review of the options; "B. granite" is a choice.
    if opened and not re.match(rf"\W*{_OPTION} [a-z]", opening):
        return opened
    if answer := _endorsed(response, letters) or opened:
        return answer
    if declines(response):
        # A refusal may use an option's words without choosing it, so only letters count.
        return _sole_mention(response, letters, ())
    standing = [part for part in _CLAUSE_END.split(response) if not _rules_out(part, letters)]
    closing = _SENTENCE_END.split(response)[-1]
    kept = " ".join(part for part in standing if part.strip() in closing)
    concluded = None if _LISTED.match(closing) else _sole_mention(kept, letters, choices)
    return _sole_mention("\n".join(standing), letters, choices) or concluded


def _endorsed(response: str, letters: str) -> str | None:
    """A letter alone on the last line, or else the last one picked, as in "I choose B"."""
    if alone := _ALONE.fullmatch(response.rpartition("\n")[2][:50]):
        return alone[1].upper() if alone[1].upper() in letters else None
    for match in reversed(list(_CHOSEN.finditer(response))):
        letter, start = match[match.lastindex or 0], match.start(match.lastindex or 0)
        before = response[max(match.start() - 80, 0) : match.start()]
        negated = _NOT_CHOSEN.search(before)
        if letter in letters and not negated and not _AS_WORD.match(response, start):
            return letter
    return None


def _rules_out(clause: str, letters: str) -> bool:
    """Whether the clause rejects an option by its letter, as in "B is wrong"."""
    named = re.match(
        rf"\W*(?:\w+, )?(?:(?i:it|the answer|that)(?:'s| is| can)?)? ?(?:not |n't be )?{_OPTION}",
        clause,
    )
    if not named or named[1] not in letters or _AS_WORD.match(clause, named.start(1)):
        return False
    # What follows a label such as "B." is the option's own text, which may well say "not".
    if re.match(r"[.):] [^-:]*$", clause[named.end(1) :]):
        return bool(_RULES_OUT.search(clause[: named.end(1)]))
    return bool(_RULES_OUT.search(re.split(r",|\b(?:because|since|as)\b", clause)[0]))


@lru_cache(maxsize=1 << 12)
def _words(text: str) -> str:
    return " ".join(re.findall(r"(?<!\w)-?\d+(?:[.,/]\d+)*|\w+|[+<>=%]", text.lower()))


def _exact_option(text: str, letters: str, choices: Sequence[str]) -> str | None:
    """The option that the whole of `text` equals, as a lone letter or in the option's words."""
    if (alone := _ALONE.fullmatch(text)) and alone.group(1).upper() in letters:
        return alone.group(1).upper()
    if lettered := _LETTERED.fullmatch(text):
        text = lettered[2] if _words(lettered[2]) in map(_words, choices) else text
    for form in (str.strip, _words):
        wanted = form(text)
        same = [a for a, choice in zip(letters, choices, strict=False) if form(choice) == wanted]
        if wanted and len(same) == 1:
            return same[0]
    return None


def _leading(line: str, letters: str, choices: Sequence[str]) -> str | None:
    if whole := _exact_option(line, letters, choices):
        return whole
    leading = _LEADING.match(line)
    if not leading or leading.group(1) not in letters or _AS_WORD.match(line, leading.start(1)):
        return None
    return None if _rules_out(_CLAUSE_END.split(line)[0], letters) else leading.group(1)


def _opens_a_list(response: str, letters: str) -> bool:
    """Whether the response starts by going through the options, rather than by choosing one."""
    listed = [letter for letter, _ in _LISTED.findall(response) if letter in letters]
    inline = re.findall(r"(?<!\S)\(?([A-Z])[).] ", first_line(response))
    if inline[: len(letters)] == list(letters) or inline[:3] == ["A", "B", "C"]:
        return True
    return bool(_LISTED.match(first_line(response))) and listed[:2] == ["A", "B"]


def names_option(text: str, letter: str, choices: Sequence[str]) -> bool:
    option = _words(typed(dict(zip(LETTERS, choices, strict=False)).get(letter, "")))
    return letter in _mentioned(text) or (bool(option) and f" {option} " in f" {_words(text)} ")


def _mentioned(text: str) -> set[str]:
    found = (m for m in _MENTION.finditer(text) if not _AS_WORD.match(text, m.start()))
    return {(mention[1] or mention[2]).upper() for mention in found}


def _sole_mention(text: str, letters: str, choices: Sequence[str]) -> str | None:
    """The single option that `text` names, by letter or else by its words."""
    named = _mentioned(text) & set(letters)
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
