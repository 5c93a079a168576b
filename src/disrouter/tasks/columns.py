"""Maps a table's columns to roles such as question: as the task says, or by the usual names."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain

from disrouter.config import Role, TaskSettings
from disrouter.grading import LETTERS, answer_kind
from disrouter.support.tables import column_name

_USUAL_NAMES: dict[Role, str] = {
    "question": "question query prompt problem input question_stem question_text stem",
    "answer": "answer answers gold gold_answer correct_answer answer_key answerkey final_answer "
    "target label reference ground_truth expected expected_answer solution output",
    "choices": "choices options answer_choices candidates endings",
    "context": "context passage article paragraph document story",
    "split": "split",
    "id": "id query_id question_id qid",
    "benchmark": "benchmark",
}
# Names that are read only where a file has none of the usual ones.
_RARER_NAMES: dict[Role, str] = {
    "question": "messages conversation conversations instruction",
    "answer": "ideal",
}
# The wrong options, where the answer is the right one: distractor1, incorrect_answers.
_WRONG = re.compile(r"(?:distractor|(?:incorrect|wrong)(?:_answer|_option)?)(?:s|_?\d{1,2})")
# One column for each option: a, b, …; option_a; choice1; answer0; opa.
OPTION = re.compile(r"((?:option|choice|answer|ending|opt?)_?|)\(?([a-z]|\d{1,2})\)?")
# The ways in which such columns count.
_OPTION_MARKS: list[Sequence[str]] = [
    LETTERS.lower(),
    [str(number) for number in range(26)],
    [str(number) for number in range(1, 27)],
]
# The columns that a task names for each role.
Given = Mapping[Role, Sequence[str] | None]


def may_be_read(name: str, given: Given) -> bool:
    """Whether a column of this name could get a role."""
    if any(name in _names(role) for role in _USUAL_NAMES):
        return True
    if name in _roots(given):
        return True
    return bool(OPTION.fullmatch(name) or _WRONG.fullmatch(name))


def may_be_question(name: str, given: Given) -> bool:
    named = [_root(column) for column in given.get("question") or ()]
    return name in named or name in _names("question")


def assign(
    header: Collection[str], task: TaskSettings, key: str, golds: bool
) -> dict[Role, list[str]]:
    """Each role's columns. A name with dots, such as answers.text, reaches into a nested one.

    There may be no answer column, since messages or scored options can hold the answer.
    """
    roles = _named_roles(header, task.columns, key)
    taken = _roots(roles)
    free = [name for name in header if name not in taken]
    _add_usual_roles(roles, free, key, golds)

    # An `input` beside an `instruction` is only what that instruction is about.
    found_input = "question" not in task.columns and roles.get("question") == ["input"]
    if found_input and "instruction" in free:
        roles["question"] = ["instruction", "input"]
    if "answer" not in roles:
        roles["answer"] = _answer_among(roles.get("choices", []))
    if "choices" not in roles:
        roles["choices"] = _option_columns(free)
        wrong = [name for name in free if _WRONG.fullmatch(name)]
        may_have_options = task.kind is None or answer_kind(task.kind).has_options
        if wrong and may_have_options and not roles["choices"] and len(roles["answer"]) == 1:
            roles["choices"] = roles["answer"] + wrong
    if not roles.get("question"):
        raise ValueError(missing("question", header, key))
    return {role: columns for role, columns in roles.items() if columns}


def _named_roles(header: Collection[str], given: Given, key: str) -> dict[Role, list[str]]:
    """The roles whose columns the task names, checked against the header."""
    roles = {}
    for role, names in given.items():
        columns = [column_name(name) for name in names or ()]
        for column in columns:
            if column not in header and _root(column) not in header:
                raise ValueError(
                    f"has no {column!r} column, which {key}.{role} names. It has {_list(header)}."
                )
        if len(columns) > 1 and role in ("split", "id", "benchmark"):
            raise ValueError(f"can have one {role} column. Name only one in {key}.{role}.")
        roles[role] = columns
    return roles


def _add_usual_roles(
    roles: dict[Role, list[str]], free: Collection[str], key: str, golds: bool
) -> None:
    """Gives each role that has no column the free one that has a usual name for it."""
    for role, names in chain(_USUAL_NAMES.items(), _RARER_NAMES.items()):
        found = [name for name in names.split() if name in free]
        if role in roles or not found:
            continue
        is_ambiguous = len(found) > 1 and found[0] != role
        is_optional = role == "id" or (role == "answer" and not golds)
        if not is_ambiguous:
            roles[role] = found[:1]
        elif not is_optional:
            raise ValueError(
                f"has {_list(found)}, and any may be the {role}. Choose with +{key}.{role}=NAME."
            )


def _answer_among(choice_columns: Sequence[str]) -> list[str]:
    """The column of the right option, where it is named as one of several choices."""
    if len(choice_columns) < 2:
        return []
    return [name for name in choice_columns if name in _names("answer")][:1]


def unused(header: Collection[str], roles: Mapping[Role, Sequence[str]]) -> list[str]:
    used = _roots(roles)
    for columns in roles.values():
        used.update(columns)
    return [name for name in header if name and name not in used]


def missing(role: Role, header: Collection[str], key: str) -> str:
    """The message for a file that has no column for this role."""
    message = (
        f"has no {role!r} column; it has {_list(header)}. Rename one, or name it with "
        f"+{key}.{role}=NAME."
    )
    if role == "answer":
        message += " If there are no answers, take a member's as the golds with reference=MEMBER."
    return message


def _names(role: Role) -> list[str]:
    return f"{_USUAL_NAMES[role]} {_RARER_NAMES.get(role, '')}".split()


def _option_columns(header: Sequence[str]) -> list[str]:
    """The longest run of two or more names that count up from a, 0 or 1, such as opa, opb."""
    by_prefix: dict[str, dict[str, str]] = defaultdict(dict)
    for name in header:
        match = OPTION.fullmatch(name)
        if match:
            prefix, mark = match.groups()
            by_prefix[prefix][mark] = name
    longest: list[str] = []
    for by_mark in by_prefix.values():
        for marks in _OPTION_MARKS:
            run = []
            for mark in marks:
                if mark not in by_mark:
                    break
                run.append(by_mark[mark])
            if len(run) > max(len(longest), 1):
                longest = run
    return longest


def _root(column: str) -> str:
    """The table's column that a dotted name reaches into."""
    return column_name(column).partition(".")[0]


def _roots(roles: Given) -> set[str]:
    roots: set[str] = set()
    for columns in roles.values():
        roots.update(_root(column) for column in columns or ())
    return roots


def _list(names: Collection[str]) -> str:
    return ", ".join([name for name in names if name][:20]) or "none"
