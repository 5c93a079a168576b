"""Turns one row of a user's table into a query."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from disrouter.config import Role
from disrouter.grading import answer_kind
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
    answer_is_option: bool = False  # Whether one column always holds the right option.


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
        by_role = {}
        for role, columns in self.roles.items():
            by_role[role] = [cells.at(record, column) for column in columns]
        chat = _chat(by_role["question"])
        context = _joined([_passage(cell) for cell in by_role.get("context", [])])
        offered, answer_cells = self._options(by_role)
        _check_question(chat, context, offered)
        benchmark = _joined(by_role.get("benchmark", [])) or self.task.name
        if benchmark in GROUPS:
            raise ValueError(f"{benchmark!r} names a group of benchmarks. Rename that benchmark.")
        query = Query(
            id=_joined(by_role.get("id", [])) or usual_id,
            benchmark=benchmark,
            question=chat.question,
            kind=self._kind(offered),
            golds=(),
            choices=offered.texts,
            context=context,
            system=chat.system,
        )
        row = Row(where, query, offered, _split(by_role), chat.earlier)
        row.answer_is_option = self._answer_among_options is not None
        if not self.task.golds:
            self._infer_kind_alone(row, answer_cells)
        elif "answer" in by_role:
            self._add_answers(row, answer_cells)
        else:
            self._add_answers(row, [chat.reply])
        if not row.query.choices:
            row.query = replace(row.query, normaliser="squad")
        return row

    @property
    def _answer_among_options(self) -> str | None:
        """The answer's column, if it is also one of several that hold the options."""
        answer_columns = self.roles.get("answer", ())
        option_columns = self.roles.get("choices", ())
        if len(answer_columns) != 1 or len(option_columns) < 2:
            return None
        if answer_columns[0] not in option_columns:
            return None
        return answer_columns[0]

    def _options(self, by_role: Cells) -> tuple[Options, list[Any]]:
        """The row's options, and those of its answer cells that are still to be read."""
        option_cells = by_role.get("choices", [])
        answer_cells = by_role.get("answer", [])
        answer_column = self._answer_among_options
        if answer_column:
            found = options.around_answer(option_cells, self.roles["choices"], answer_column)
            if found.texts:
                return found, []
            return found, answer_cells
        if len(option_cells) > 1:
            return options.in_columns(option_cells), answer_cells
        if option_cells:
            found = options.in_cell(option_cells[0], self.roles["choices"][0])
            if self.roles["choices"] == self.roles.get("answer"):
                return found, []
            return found, answer_cells
        # Scores that are named as the answer hold the options too.
        if len(answer_cells) == 1:
            column = self.roles["answer"][0]
            if "score" in column and isinstance(cells.structure(answer_cells[0]), dict):
                return options.in_cell(answer_cells[0], column), []
        return Options(), answer_cells

    def _kind(self, offered: Options) -> Kind:
        """The kind, so far as the task and the options settle it."""
        kind = self.task.settings.kind
        if not offered.texts:
            return kind or "span"
        # A judge is needless for a row with options, so a judged task may have some.
        if kind and not (answer_kind(kind).has_options or answer_kind(kind).needs_judge):
            fix = self.task.override("columns.choices=null")
            raise ValueError(f"it has options, but the kind is {kind}. Leave them out with {fix}.")
        return "choice"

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
        right = row.options.right
        if right:
            if not all(names_any(answer, row.options, right) for answer in answers):
                raise ValueError(
                    f"the answer is {answers[0][:60]!r}, but the options mark "
                    f"{' and '.join(right)} as right. Fix one, or leave the answers out with "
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
        """The accepted answers in these cells, as they are written."""
        fix = self.task.override("answer_as=text")
        answers = []
        for cell in answer_cells:
            turns = messages.turns(cell)
            if turns is not None:
                _, last_text = turns[-1]
                answers.append(last_text)
                continue
            if str(cell).strip() in offered.texts + offered.written:
                answers += cells.answers(cell, False, fix)
                continue
            flags = _written_flags(cell, offered)
            answers += flags or cells.answers(cell, self._has_lists_in_text, fix)
        return tuple(answer for answer in answers if answer)

    @property
    def _has_lists_in_text(self) -> bool:
        """Whether bars and brackets mark a list. In mathematics or prose they are in the answer."""
        settings = self.task.settings
        if not self.is_csv or settings.answer_as == "text":
            return False
        if settings.kind:
            return answer_kind(settings.kind).gold_may_be_list
        return not self.is_maths

    def _settle_open_kind(self, row: Row) -> None:
        """Sets the kind of a row that has no options column, and reads its golds for that kind."""
        query = row.query
        kind = self.task.settings.kind
        letters = [bare_letter(gold) for gold in query.golds]
        may_have_options = kind is None or answer_kind(kind).has_options
        if may_have_options and all(letters):
            # With kind=choice a question stays as it is, unless it has letters past H.
            least = len(_BARE_LETTERS) + 1 if kind else 2
            if _move_options_out(row, least):
                row.query = replace(row.query, golds=tuple(f"({letter})" for letter in letters))
                return
            if set(letters) <= set(options.letters_within(query.question)):
                kind = "choice"
        if not kind:
            kind = _inferred_kind(query.golds, self.is_maths)
        golds = query.golds
        if kind == "number":
            golds = tuple(_number(gold) for gold in golds)
        elif kind == "choice":
            golds = tuple(_letter(gold) for gold in golds)
        row.query = replace(query, kind=kind, golds=golds)


def _move_options_out(row: Row, least: int = 2) -> bool:
    """Makes options of the lettered lines that end the question, if there are `least` of them."""
    question, listed = options.at_end_of(row.query.question)
    if len(listed) < least:
        return False
    row.options = Options(listed)
    row.query = replace(row.query, question=question, kind="choice", choices=listed)
    return True


def _chat(question_cells: Sequence[Any]) -> messages.Conversation:
    """The last cell's chat, with the questions of all the cells as its question."""
    chats = [messages.conversation(cell) for cell in question_cells]
    question = _joined([chat.question for chat in chats])
    return replace(chats[-1], question=question)


def _check_question(chat: messages.Conversation, context: str, offered: Options) -> None:
    if not chat.question:
        raise ValueError("the question is empty. Fill it in.")
    texts = (chat.question, chat.system, chat.earlier, context, *offered.texts)
    if sum(map(len, texts)) > MOST_CHARACTERS:
        raise ValueError(f"the question is over {MOST_CHARACTERS:,} characters. Shorten it.")


def _joined(parts: Sequence[Any]) -> str:
    texts = [cells.text(part) for part in parts]
    return "\n\n".join(text for text in texts if text)


def _passage(cell: Any) -> Any:
    turns = messages.turns(cell)
    if turns is None:
        return cell
    return transcript(turns)


def _split(by_role: Cells) -> str | None:
    if "split" not in by_role:
        return None
    given = cells.text(by_role["split"][0])
    if given.lower() not in SPLIT_NAMES:
        raise ValueError(f"the split is {given!r}. Use train, calibration or test.")
    return SPLIT_NAMES[given.lower()]


def _are_flags(answers: Sequence[str], offered: Options) -> bool:
    """Whether the answers are a flag for each option. Two of several, 0 and 1, are indices."""
    is_mixture = 1 < len(set(answers)) < len(answers)
    return options.are_flags(answers) and (len(answers) == len(offered.texts) or is_mixture)


def _written_flags(cell: Any, offered: Options) -> list[str]:
    """The flags in a text such as [0, 1, 0] or 0 1 0, if it is one."""
    if not offered.texts or not isinstance(cell, str):
        return []
    parts = re.split(r"[\s,;|]+", cell.strip(" []()"))
    parts = [part.removesuffix(".") for part in parts]  # NumPy prints 1.0 as 1.
    if not _are_flags(parts, offered):
        return []
    return parts


def _inferred_kind(answers: tuple[str, ...], maths: bool) -> Kind:
    """In a file of mathematics, plain answers such as 5 are `math` too."""
    if any(map(is_latex, answers)):
        return "math"
    if maths and not any(map(has_words, answers)):
        return "math"
    # A leading zero marks a code, such as 007, which 7 does not match.
    numeric = [_is_number(answer) and not re.match(r"0\d", answer) for answer in answers]
    return "number" if all(numeric) else "span"


def _is_number(answer: str) -> bool:
    """Whether the answer is one number. Refuses one such as 1,5, which may be two."""
    answer = typed(answer)
    if _UNCLEAR_NUMBER.fullmatch(answer):
        raise ValueError(
            f"the answer {answer!r} may be a decimal or a list. Write decimals with a point, "
            "and lists with a space after each comma."
        )
    digits = answer.strip().removesuffix("%").strip()
    return NUMBER.fullmatch(digits) is not None


def _number(answer: str) -> str:
    """The gold as a number. A worked solution is accepted if it marks its result."""
    if _is_number(answer):
        return answer
    number = extract_number(typed(answer))
    if number is None or not (stated_answers(answer) or len(NUMBER.findall(answer)) == 1):
        raise ValueError(f"the answer {answer[:60]!r} is not one number. Fix it, or the `kind`.")
    return number


def _letter(answer: str) -> str:
    letter = bare_letter(answer)
    if letter not in _BARE_LETTERS:
        raise ValueError(f"it has no options, and the answer {answer[:60]!r} is not from A to H.")
    return letter
