"""Multiple-choice answers, given as a letter or as the option's own text."""

import re
import string
from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest

from disrouter.grading.markers import declines, first_line, is_rejection, stated_answers
from disrouter.grading.markup import plain, typed

LETTERS = string.ascii_uppercase
_LETTERS_WITHOUT_OPTIONS = 8

# A letter with a sign, as in C++ or A-, is a word.
_OPTION = r"(?:(?i:option|choice) )?\(?(?<![\w'])([A-Z])(?![\w'+#-]|\.\w)\)?"
_ALONE = re.compile(r"\W*+(?:(?:option|choice) \W*)?([a-z])(?![+#-])\W*", re.IGNORECASE)
_LEADING = re.compile(rf"[\W_]*(?:(?i:option|choice) \W*)?{_OPTION}")
_MENTION = re.compile(r"(?<![A-Za-z\d_'°/[-])(?<!\w\.)([A-Z])(?![A-Za-z\d_'^+#-]|\.\w)|\(([a-z])\)")
_SEVERAL = re.compile(
    r"\W*(?:(?i:both|either|options?) )*\(?[A-Z][).]?\s*(?:,|/|&|,? or|,? and)\s*"
    r"(?:(?i:option) )?\(?[A-Z](?![\w']|(?<=[AI]) (?!or\b|and\b|are\b)[a-z])"
    r"|\W*[A-Z][.)] [^.]* or \(?[A-Z][.)] "
)
_LISTED = re.compile(r"^\W*([A-Z])[.):]", re.MULTILINE)
# "A" and "I" are also words. Followed by one of these, they are option letters.
_AS_LETTER = r"(?:is|or|and|because|since|as|seems|would|was|are|does|can|cannot)(?:n?'t)?\b"
_AS_WORD = re.compile(rf"A +(?!{_AS_LETTER})[\w\"']|I +(?!(?:is|or|and|because|since|as)\b)\w")
_NONE_OF_THEM = re.compile(r"\bnone of (?:the|these)\b", re.IGNORECASE)
_LABEL = re.compile(r"\(?\b([A-Za-z])[.):] +")
_CHOSEN = re.compile(
    rf"(?i:\b(?:choose|pick|select|go(?:ing)? with|opt for|leav(?:es|ing)(?: us with| only)?"
    rf"|must be|choice is) ){_OPTION}"
    rf"|{_OPTION}(?:[.,:]? \(?[^.,\n()]{{1,40}}?[,)]?)?? (?:is|seems|must be|would be) "
    r"(?:therefore |thus |clearly )?(?:the )?(?:only |most )?(?:correct|right|best|answer)\b"
    rf"|(?:\n\W*|(?i:\b(?:so|thus|therefore|hence|it's|is),? )){_OPTION}[^\w…]*$"
)
_NOT_CHOSEN = re.compile(
    r"(?i)(?:n't|\b(?:not|nor|if|(?:many|some)(?: \w\w+){0,2}))\W*$"
    r"|\b(?:none of|neither)\b[^.;\n]*$"
)
_CLAUSE_END = re.compile(
    r"\n|(?<=[\w)…][.!?;])(?<!\b[A-Z]\.(?= [a-z]))\s+|,? \b(?:but|while|whereas|so)\b"
    r"|, (?=not\b|which\b)|,? (?=because\b|since\b)"
)
_VERDICT = (
    r"\b(?i:no|wrong|incorrect|out|eliminated|(?:not|\w+n't) (?:be )?(?:it|that|right|correct|fit))"
    r"(?=\W*$|,| as\b)"
)
# A verdict on the option before, as in "..., so no" and "That is wrong".
_DISMISSAL = re.compile(rf"\W*(?i:(?:it|this|that|which)\S* (?:\w+ ){{0,2}}?)?{_VERDICT}")
_RULES_OUT = re.compile(
    rf"(?i:\bnot|n't be|\brules? out|\beliminate) {_OPTION}|{_OPTION}.{{0,200}}{_VERDICT}"
    rf"|^\W*(?:\w+, )?{_OPTION}(?:(?<!\))|(?= {_AS_LETTER})) (?:(?!,|\b(?:as|that|which)\b).)*"
    r"(?:n't|\b(?:not|cannot|no|neither|nor|wrong|incorrect|false|fails|unlikely|tempting))\b"
)


def extract_choice(response: str, choices: Sequence[str]) -> str | None:
    letters = LETTERS[: len(choices) or _LETTERS_WITHOUT_OPTIONS]
    choices = [typed(choice) for choice in choices]
    # The raw text comes first, since an option may itself hold stars or dollars.
    short = len(response) < max([40, *map(len, choices)]) + 10
    if short and (whole := _exact_option((response, plain(response)), letters, choices)):
        return whole
    for marked in stated_answers(response):
        if whole := _exact_option((stated := plain(marked), marked), letters, choices):
            return whole
        if _SEVERAL.match(stated) or is_rejection(stated) or _NONE_OF_THEM.match(stated):
            return None
        first = next(iter(_standing(stated, choices)), "")
        if answer := _leading(first, letters) or _sole_mention(stated, letters, choices):
            return answer
    return _unmarked_choice(plain(response), letters, choices)


def _unmarked_choice(response: str, letters: str, choices: Sequence[str]) -> str | None:
    """The option chosen by a response that has no marker such as "Answer:"."""
    line = first_line(response)
    if is_rejection(response) or _SEVERAL.match(line):
        return None
    line = "" if _opens_a_list(response) else line
    first, standing = "".join(_standing(line, choices)[:1]), "\n".join(_standing(response, choices))
    # "B. granite" is a choice, while "B is a rock" may start a review of the options.
    if answer := _exact_option((line, first), letters, choices) or _endorsed(standing, letters):
        return answer
    if declines(response):  # A refusal may use an option's words without choosing it.
        return _leading(first, letters) or _sole_mention(response, letters, ())
    closing = re.split(r"\n|(?<=\w\w[.!?])\s+|\.\s+(?=So\b|Thus|Hence|Therefore)", response)[-1]
    concluded = "" if _LISTED.match(closing) else " ".join(_standing(closing, choices))
    named = _sole_mention(standing, letters, choices) or _sole_mention(concluded, letters, choices)
    # If no other stands, "B. granite is wrong" answers a question that asks which one is.
    quoted = line if _labelled(line, choices) != line else ""
    return _leading(first, letters) or named or _leading(quoted, letters)


def _endorsed(response: str, letters: str) -> str | None:
    """The last letter picked, as in "I choose B", "So B." or alone on the last line."""
    for match in reversed(list(_CHOSEN.finditer(response))):
        letter, start = match[match.lastindex or 0], match.start(match.lastindex or 0)
        negated = _NOT_CHOSEN.search(response[max(match.start() - 80, 0) : match.start()])
        if letter in letters and not negated and not _AS_WORD.match(response, start):
            return letter
    return None


def _standing(text: str, choices: Sequence[str]) -> list[str]:
    """The text's clauses, less those that rule an option out, or that the next one dismisses."""
    clauses = [clause for clause in _CLAUSE_END.split(_labelled(text, choices)) if clause.strip()]
    return [
        clause
        for clause, following in zip_longest(clauses, clauses[1:], fillvalue="")
        if not (_DISMISSAL.match(following) or _rules_out(clause))
    ]


def _rules_out(clause: str) -> bool:
    found = _RULES_OUT.search(clause)
    return found is not None and not _AS_WORD.match(clause, found.start(found.lastindex or 0))


def _labelled(text: str, choices: Sequence[str]) -> str:
    """The text with "B. granite" as "B…", since an option's own words may say "not" or "wrong"."""
    for label in reversed(list(_LABEL.finditer(text))):
        own = dict(zip(LETTERS, choices, strict=False)).get(label[1].upper(), "").rstrip(".")
        if own and text[label.end() : label.end() + len(own)].lower() == own.lower():
            text = f"{text[: label.start()]}{label[1].upper()}…{text[label.end() + len(own) :]}"
    return text


@lru_cache(maxsize=1 << 12)
def _words(text: str) -> str:
    return " ".join(
        re.findall(r"(?<!\w)-?\d+(?:[.,/]\d+)*|\w+|[+<>=%]|(?<=\w)[#-](?!\w)", text.lower())
    )


def _exact_option(texts: Sequence[str], letters: str, choices: Sequence[str]) -> str | None:
    """The option that the whole of a text equals, as a lone letter or in the option's words."""
    for text in texts:
        if (alone := _ALONE.fullmatch(text)) and alone[1].upper() in letters:
            return alone[1].upper()
        unlabelled = text[label.end() :] if (label := _LABEL.match(text)) else text
        for form, wanted in ((str.strip, text), (_words, text), (_words, unlabelled)):
            same = [
                a for a, own in zip(letters, choices, strict=False) if form(own) == form(wanted)
            ]
            if form(wanted) and len(same) == 1:
                return same[0]
    return None


def _leading(text: str, letters: str) -> str | None:
    found = _LEADING.match(text)
    is_letter = found and found[1] in letters and not _AS_WORD.match(text, found.start(1))
    return found[1] if found and is_letter else None


def _opens_a_list(response: str) -> bool:
    """Whether the response starts by going through the options, rather than by choosing one."""
    inline = re.findall(r"(?<!\S)\(?([A-Z])[).] ", line := first_line(response))
    listed = _LISTED.findall(response) if _LISTED.match(line) else []
    return ["A", "B"] in (inline[:2], listed[:2])


def names_option(text: str, letter: str, choices: Sequence[str]) -> bool:
    option = _words(typed(dict(zip(LETTERS, choices, strict=False)).get(letter, "")))
    return letter in _mentioned(text) or (bool(option) and f" {option} " in f" {_words(text)} ")


def _mentioned(text: str) -> set[str]:
    found = (m for m in _MENTION.finditer(text) if not _AS_WORD.match(text, m.start()))
    return {(mention[1] or mention[2]).upper() for mention in found}


def _sole_mention(text: str, letters: str, choices: Sequence[str]) -> str | None:
    """The single option that `text` names, by letter or else by its words."""
    if not (named := _mentioned(text) & set(letters)):
        words, phrases = f" {_words(text)} ", [f" {_words(choice)} " for choice in choices]
        quoted = {phrase for phrase in phrases if phrase.strip() and phrase in words}
        # "dark blue" also contains the option "blue".
        whole = {own for own in quoted if not any(own in other for other in quoted - {own})}
        named = {letter for letter, own in zip(letters, phrases, strict=False) if own in whole}
    return named.pop() if len(named) == 1 else None
