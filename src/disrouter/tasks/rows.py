"""Turns one row of a user's table into a query."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from disrouter.config import Role
from disrouter.grading.markers import stated_answers
from disrouter.grading.markup import typed
from disrouter.grading.maths import has_words, is_latex
from disrouter.grading.numbers import NUMBER, extract_number
from disrouter.tasks import cells, messages, options
from disrouter.tasks.answer_keys import bare_letter, names_any
from disrouter.tasks.options import Options
from disrouter.tasks.prompts import transcript
from disrouter.tasks.splits import SPLIT_NAMES
from disrouter.tasks.task import Task
from disrouter.types import GROUPS, MOST_CHARACTERS, Kind, Query

_UNCLEAR_NUMBER = re.compile(r"-?(?:\d+,\d{1,2}|0,\d+|\d+,\d{4,}|\d{1,3}(?:\.\d{3})+,\d+)")
# The letters that the grader knows for a query with no options.
_BARE_LETTERS = tuple("ABCDEFGH")
Cells = Mapping[Role, list[Any]]


@dataclass(eq=False, slots=True)
class Row:
    """One row of a file. Its query's golds are as written, and not yet option letters."""

    where: str  # The file and row number, for messages.
    query: Query
    options: Options
    split: str | None
    earlier: str = ""  # A chat's turns before its question.
    has_list_in_text: bool = False  # Whether a CSV cell was read as several answers.
    answer_is_option: bool = False  # Whether the right option has a column of its own.


class NoAnswerColumn(Exception):
    """The file has no answer column, and a row gives its answer in no other way."""


@dataclass(frozen=True)
class RowReader:
    """Reads the rows of one file. It raises ValueError for a row that cannot be read."""

    task: Task
    roles: Mapping[Role, Sequence[str]]
    is_csv: bool
    is_maths: bool  # Whether the file's answers are LaTeX.

    def read(self, record: Mapping[Any, Any], where: str, usual_id: str) -> Row:
        row = {role: [cells.at(record, name) for name in own] for role, own in self.roles.items()}
        chats = [*map(messages.conversation, row["question"])]
        chat = replace(chats[-1], question=_joined([own.question for own in chats]))
        context = _joined([*map(_passage, row.get("context", []))])
        offered, answer_cells = self._options(row)
        if not chat.question:
            raise ValueError("the question is empty. Fill it in.")
        texts = chat.question, chat.system, chat.earlier, context, *offered.texts
        if sum(map(len, texts)) > MOST_CHARACTERS:
            raise ValueError(f"the question is over {MOST_CHARACTERS:,} characters. Shorten it.")
        if (benchmark := _joined(row.get("benchmark", [])) or self.task.name) in GROUPS:
            raise ValueError(f"{benchmark!r} names a group of benchmarks. Rename that benchmark.")
        query = Query(
            id=_joined(row.get("id", [])) or usual_id,
            benchmark=benchmark,
            question=chat.question,
            kind=self._kind(offered),
            golds=(),
            choices=offered.texts,
            context=context,
            system=chat.system,
        )
        found = Row(where, query, offered, _split(row), chat.earlier)
        found.answer_is_option = self._answer_among_options is not None
        if self.task.golds:
            self._add_answers(found, answer_cells if "answer" in row else [chat.reply])
        else:
            self._infer_kind_alone(found, answer_cells)
        if not found.query.choices:
            found.query = replace(found.query, normaliser="squad")
        return found

    @property
    def _answer_among_options(self) -> str | None:
        answer, choices = self.roles.get("answer", ()), self.roles.get("choices", ())
        return answer[0] if len(answer) == 1 and len(choices) > 1 and answer[0] in choices else None

    def _options(self, row: Cells) -> tuple[Options, list[Any]]:
        """The row's options, and those of its answer cells that are still to be read."""
        given, answers = row.get("choices", []), row.get("answer", [])
        if answer := self._answer_among_options:
            found = options.around_answer(given, self.roles["choices"], answer)
            return found, [] if found.texts else answers
        if len(given) > 1:
            return options.in_columns(given), answers
        if given:
            found = options.in_cell(given[0], self.roles["choices"][0])
            return found, [] if self.roles["choices"] == self.roles.get("answer") else answers
        # Scores that are named as the answer hold the options too.
        if len(answers) == 1 and "score" in (column := self.roles["answer"][0]):
            is_mapping = isinstance(cells.structure(answers[0]), dict)
            return (options.in_cell(answers[0], column), []) if is_mapping else (Options(), answers)
        return Options(), answers

    def _kind(self, offered: Options) -> Kind:
        """The kind, so far as the task and the options settle it."""
        kind = self.task.settings.kind
        if offered.texts and kind not in (None, "choice", "judge"):
            fix = self.task.override("columns.choices=null")
            raise ValueError(f"it has options, but the kind is {kind}. Leave them out with {fix}.")
        return "choice" if offered.texts else kind or "span"

    def _infer_kind_alone(self, row: Row, answer_cells: Sequence[Any]) -> None:
        """For a task without golds. Any answers only hint at the kind, so they may be anything."""
        with suppress(ValueError, NoAnswerColumn):
            self._add_answers(row, answer_cells)
        if not (row.query.golds or row.query.choices or self.task.settings.kind):
            _move_options_out(row)
        row.query = replace(row.query, golds=())

    def _add_answers(self, row: Row, answer_cells: Sequence[Any]) -> None:
        answers = self._answers(answer_cells, row.options)
        if row.options.texts and _are_flags(answers, row.options):
            row.options = replace(row.options, right=options.flagged(answers, row.options))
            if len(row.options.right) in (0, len(answers)):
                raise ValueError(
                    "the answer flags every option alike. Give only the right one a 1."
                )
            answers = ()
        if right := row.options.right:
            if not all(names_any(answer, row.options, right) for answer in answers):
                raise ValueError(
                    f"the answer is {answers[0][:60]!r}, but the options mark "
                    f"{' and '.join(right)} as right. Mend one, or leave the answers out with "
                    f"{self.task.override('columns.answer=null')}."
                )
            row.query = replace(row.query, golds=right)
            return
        if not answers:
            if "answer" not in self.roles:
                raise NoAnswerColumn
            raise ValueError("the answer is empty. Fill it in.")
        row.has_list_in_text = self.is_csv and len(answers) > len(answer_cells)
        row.query = replace(row.query, golds=answers)
        if not row.options.texts:
            self._settle_open_kind(row)

    def _answers(self, answer_cells: Sequence[Any], offered: Options) -> tuple[str, ...]:
        settings, answers = self.task.settings, []
        # In mathematics or prose, bars and brackets are part of the answer and mark no list.
        is_whole = settings.kind in ("math", "judge") or (self.is_maths and not settings.kind)
        lists_in_text = self.is_csv and settings.answer_as != "text" and not is_whole
        fix = self.task.override("answer_as=text")
        for cell in answer_cells:
            is_option = str(cell).strip() in (*offered.texts, *offered.written)
            if (turns := messages.turns(cell)) is not None:
                answers.append(turns[-1][1])
            elif offered.texts and not is_option and (flags := _written_flags(cell, offered)):
                answers += flags
            else:
                answers += cells.answers(cell, lists_in_text and not is_option, fix)
        return tuple(filter(None, answers))

    def _settle_open_kind(self, row: Row) -> None:
        """Sets the kind of a row that has no options column, and reads its golds for that kind."""
        query, kind = row.query, self.task.settings.kind
        letters = tuple(map(bare_letter, query.golds))
        if kind in (None, "choice") and all(letters):
            # With kind=choice a question stays as it is, unless it has letters past H.
            if _move_options_out(row, least=len(_BARE_LETTERS) + 1 if kind else 2):
                row.query = replace(row.query, golds=tuple(f"({letter})" for letter in letters))
                return
            if set(letters) <= set(options.letters_within(query.question)):
                kind = "choice"
        kind = kind or _inferred_kind(query.golds, self.is_maths)
        convert = {"number": _number, "choice": _letter}.get(kind, str)
        row.query = replace(query, kind=kind, golds=tuple(map(convert, query.golds)))


def _move_options_out(row: Row, least: int = 2) -> bool:
    """Makes options of the lettered lines that end the question, if there are `least` of them."""
    question, listed = options.at_end_of(row.query.question)
    if len(listed) >= least:
        row.options = Options(listed)
        row.query = replace(row.query, question=question, kind="choice", choices=listed)
    return len(listed) >= least


def _joined(parts: Sequence[Any]) -> str:
    return "\n\n".join(filter(None, map(cells.text, parts)))


def _passage(cell: Any) -> Any:
    return cell if (turns := messages.turns(cell)) is None else transcript(turns)


def _split(row: Cells) -> str | None:
    if "split" not in row:
        return None
    if (given := cells.text(row["split"][0])).lower() not in SPLIT_NAMES:
        raise ValueError(f"the split is {given!r}. Use train, calibration or test.")
    return SPLIT_NAMES[given.lower()]


def _are_flags(answers: Sequence[str], offered: Options) -> bool:
    """Whether the answers are a flag for each option. Two of several, 0 and 1, are indices."""
    is_mixture = 1 < len(set(answers)) < len(answers)
    return options.are_flags(answers) and (len(answers) == len(offered.texts) or is_mixture)


def _written_flags(cell: Any, offered: Options) -> list[str]:
    """The flags in a text such as [0, 1, 0] or 0 1 0, if it is one."""
    parts = re.split(r"[\s,;|]+", cell.strip(" []()")) if isinstance(cell, str) else []
    parts = [part.removesuffix(".") for part in parts]  # NumPy prints 1.0 as 1.
    return parts if _are_flags(parts, offered) else []


def _inferred_kind(answers: tuple[str, ...], maths: bool) -> Kind:
    """In a file of mathematics, plain answers such as 5 are `math` too."""
    if any(map(is_latex, answers)) or (maths and not any(map(has_words, answers))):
        return "math"
    # A leading zero marks a code, such as 007, which 7 does not match.
    numeric = [_is_number(a) and not re.match(r"0\d", a) for a in answers]
    return "number" if all(numeric) else "span"


def _is_number(answer: str) -> bool:
    digits = _unambiguous(typed(answer)).strip().removesuffix("%").strip()
    return NUMBER.fullmatch(digits) is not None


def _unambiguous(answer: str) -> str:
    if _UNCLEAR_NUMBER.fullmatch(answer):
        raise ValueError(
            f"the answer {answer!r} may be a decimal or a list. Write decimals with a point, "
            "and lists with a space after each comma."
        )
    return answer


def _number(answer: str) -> str:
    """The gold as a number. A worked solution is accepted if it marks its result."""
    if _is_number(answer):
        return answer
    number = extract_number(typed(answer))
    if number is None or not (stated_answers(answer) or len(NUMBER.findall(answer)) == 1):
        raise ValueError(f"the answer {answer[:60]!r} is not one number. Mend it, or the `kind`.")
    return number


def _letter(answer: str) -> str:
    if (letter := bare_letter(answer)) not in _BARE_LETTERS:
        raise ValueError(f"it has no options, and the answer {answer[:60]!r} is not from A to H.")
    return letter
