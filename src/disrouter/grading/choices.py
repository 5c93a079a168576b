"""Multiple-choice answers, given as a letter or as the option's text."""

import re
import string
from collections.abc import Callable, Sequence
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
_DISMISSING_WORD = (
    r"\b(?i:no|wrong|incorrect|out|eliminated|(?:not|\w+n't) (?:be )?(?:it|that|right|correct|fit))"
    r"(?=\W*$|,| as\b)"
)
# A clause that dismisses the option before, as in "..., so no" and "That is wrong".
_DISMISSAL = re.compile(rf"\W*(?i:(?:it|this|that|which)\S* (?:\w+ ){{0,2}}?)?{_DISMISSING_WORD}")
_RULES_OUT = re.compile(
    rf"(?i:\bnot|n't be|\brules? out|\beliminate) {_OPTION}"
    rf"|{_OPTION}.{{0,200}}{_DISMISSING_WORD}"
    rf"|^\W*(?:\w+, )?{_OPTION}(?:(?<!\))|(?= {_AS_LETTER})) (?:(?!,|\b(?:as|that|which)\b).)*"
    r"(?:n't|\b(?:not|cannot|no|neither|nor|wrong|incorrect|false|fails|unlikely|tempting))\b"
)
_SENTENCE_BREAK = re.compile(r"\n|(?<=\w\w[.!?])\s+|\.\s+(?=So\b|Thus|Hence|Therefore)")
_LISTED_INLINE = re.compile(r"(?<!\S)\(?([A-Z])[).] ")
_WORD = re.compile(r"(?<!\w)-?\d+(?:[.,/]\d+)*|\w+|[+<>=%]|(?<=\w)[#-](?!\w)")


def extract_choice(response: str, choices: Sequence[str]) -> str | None:
    """The letter of the option that the response chooses, or None."""
    letters = LETTERS[: len(choices) or _LETTERS_WITHOUT_OPTIONS]
    choices = [typed(choice) for choice in choices]
    longest_option = max(map(len, choices), default=0)
    if len(response) < max(longest_option, 40) + 10:
        # The raw text comes first, since an option may itself hold stars or dollars.
        answer = _exact_option((response, plain(response)), letters, choices)
        if answer:
            return answer
    for marked in stated_answers(response):
        stated = plain(marked)
        answer = _exact_option((stated, marked), letters, choices)
        if answer:
            return answer
        if _SEVERAL.match(stated) or is_rejection(stated) or _NONE_OF_THEM.match(stated):
            return None
        first_clause = _first_standing_clause(stated, choices)
        answer = _leading_letter(first_clause, letters) or _sole_mention(stated, letters, choices)
        if answer:
            return answer
    return _unmarked_choice(plain(response), letters, choices)


def _unmarked_choice(response: str, letters: str, choices: Sequence[str]) -> str | None:
    """The option chosen by a response that has no marker such as "Answer:"."""
    line = first_line(response)
    if is_rejection(response) or _SEVERAL.match(line):
        return None
    if _opens_a_list(response):
        line = ""
    first_clause = _first_standing_clause(line, choices)
    standing = "\n".join(_standing_clauses(response, choices))

    # "B. granite" is a choice, while "B is a rock" may start a review of the options.
    answer = _exact_option((line, first_clause), letters, choices)
    if answer:
        return answer
    answer = _endorsed(standing, letters) or _leading_letter(first_clause, letters)
    if answer:
        return answer
    if declines(response):  # A refusal may use an option's words without choosing it.
        return _sole_mention(response, letters, ())
    answer = _sole_mention(standing, letters, choices)
    if answer:
        return answer
    answer = _sole_mention(_conclusion(response, choices), letters, choices)
    if answer:
        return answer
    # If no other stands, "B. granite is wrong" answers a question that asks which one is.
    quotes_an_option = _without_option_texts(line, choices) != line
    if quotes_an_option:
        return _leading_letter(line, letters)
    return None


def _conclusion(response: str, choices: Sequence[str]) -> str:
    """What stands of the last sentence, unless that is an item in a list of the options."""
    last_sentence = _SENTENCE_BREAK.split(response)[-1]
    if _LISTED.match(last_sentence):
        return ""
    return " ".join(_standing_clauses(last_sentence, choices))


def _endorsed(response: str, letters: str) -> str | None:
    """The last letter picked, as in "I choose B", "So B." or alone on the last line."""
    for match in reversed(list(_CHOSEN.finditer(response))):
        letter_group = match.lastindex or 0
        letter = match[letter_group]
        before = response[max(match.start() - 80, 0) : match.start()]
        is_negated = _NOT_CHOSEN.search(before)
        is_word = _AS_WORD.match(response, match.start(letter_group))
        if letter in letters and not is_negated and not is_word:
            return letter
    return None


def _standing_clauses(text: str, choices: Sequence[str]) -> list[str]:
    """The text's clauses, except those that rule an option out, or that the next one dismisses."""
    pieces = _CLAUSE_END.split(_without_option_texts(text, choices))
    clauses = [piece for piece in pieces if piece.strip()]
    standing = []
    for clause, following in zip_longest(clauses, clauses[1:], fillvalue=""):
        if not _DISMISSAL.match(following) and not _rules_out(clause):
            standing.append(clause)
    return standing


def _first_standing_clause(text: str, choices: Sequence[str]) -> str:
    clauses = _standing_clauses(text, choices)
    if not clauses:
        return ""
    return clauses[0]


def _rules_out(clause: str) -> bool:
    found = _RULES_OUT.search(clause)
    if found is None:
        return False
    letter_start = found.start(found.lastindex or 0)
    return not _AS_WORD.match(clause, letter_start)


def _without_option_texts(text: str, choices: Sequence[str]) -> str:
    """The text with "B. granite" as "B…", since an option's words may say "not" or "wrong"."""
    for label in reversed(list(_LABEL.finditer(text))):
        letter = label[1].upper()
        option = _option_text(letter, choices).rstrip(".")
        end = label.end() + len(option)
        if option and text[label.end() : end].lower() == option.lower():
            text = f"{text[: label.start()]}{letter}…{text[end:]}"
    return text


def _option_text(letter: str, choices: Sequence[str]) -> str:
    """The option that has this letter; "" if none has."""
    by_letter = dict(zip(LETTERS, choices, strict=False))
    return by_letter.get(letter, "")


@lru_cache(maxsize=1 << 12)
def _words(text: str) -> str:
    return " ".join(_WORD.findall(text.lower()))


def _exact_option(texts: Sequence[str], letters: str, choices: Sequence[str]) -> str | None:
    """The option that the whole of a text equals, as a lone letter or in the option's words."""
    for text in texts:
        alone = _ALONE.fullmatch(text)
        if alone and alone[1].upper() in letters:
            return alone[1].upper()
        unlabelled = text
        label = _LABEL.match(text)
        if label:
            unlabelled = text[label.end() :]
        answer = (
            _sole_equal(text, str.strip, choices)
            or _sole_equal(text, _words, choices)
            or _sole_equal(unlabelled, _words, choices)
        )
        if answer:
            return answer
    return None


def _sole_equal(text: str, simplify: Callable[[str], str], choices: Sequence[str]) -> str | None:
    """The letter of the single option that equals the text, once both are simplified."""
    wanted = simplify(text)
    equal = []
    for letter, option in zip(LETTERS, choices, strict=False):
        if simplify(option) == wanted:
            equal.append(letter)
    if wanted and len(equal) == 1:
        return equal[0]
    return None


def _leading_letter(text: str, letters: str) -> str | None:
    found = _LEADING.match(text)
    if not found or found[1] not in letters or _AS_WORD.match(text, found.start(1)):
        return None
    return found[1]


def _opens_a_list(response: str) -> bool:
    """Whether the response starts by going through the options, rather than by choosing one."""
    line = first_line(response)
    if _LISTED_INLINE.findall(line)[:2] == ["A", "B"]:
        return True
    if not _LISTED.match(line):
        return False
    return _LISTED.findall(response)[:2] == ["A", "B"]


def names_option(text: str, letter: str, choices: Sequence[str]) -> bool:
    """Whether the text mentions this option, by its letter or in its words."""
    if letter in _mentioned_letters(text):
        return True
    option = _words(typed(_option_text(letter, choices)))
    return bool(option) and f" {option} " in f" {_words(text)} "


def _mentioned_letters(text: str) -> set[str]:
    letters = set()
    for mention in _MENTION.finditer(text):
        if not _AS_WORD.match(text, mention.start()):
            letter = mention[1] or mention[2]
            letters.add(letter.upper())
    return letters


def _quoted_options(text: str, choices: Sequence[str]) -> set[str]:
    """The letters of the options whose words are in the text."""
    words = f" {_words(text)} "
    phrases = [f" {_words(choice)} " for choice in choices]
    quoted = {phrase for phrase in phrases if phrase.strip() and phrase in words}
    letters = set()
    for letter, phrase in zip(LETTERS, phrases, strict=False):
        # "dark blue" also contains the option "blue".
        if phrase in quoted and not any(phrase in other for other in quoted - {phrase}):
            letters.add(letter)
    return letters


def _sole_mention(text: str, letters: str, choices: Sequence[str]) -> str | None:
    """The single option that `text` names, by letter or else by its words."""
    named = _mentioned_letters(text) & set(letters)
    if not named:
        named = _quoted_options(text, choices)
    if len(named) != 1:
        return None
    return named.pop()
