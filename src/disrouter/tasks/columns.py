"""Maps a table's columns to roles such as question: as the task says, or by the usual names."""

import re
from collections.abc import Collection, Mapping, Sequence

from disrouter.config import Role, TaskSettings
from disrouter.grading import LETTERS
from disrouter.tables import column_name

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
Given = Mapping[Role, Sequence[str] | None]


def may_be_read(name: str, given: Given) -> bool:
    named = {_root(column) for columns in given.values() for column in columns or ()}
    usual = any(name in _names(role) for role in _USUAL_NAMES)
    return usual or name in named or bool(OPTION.fullmatch(name) or _WRONG.fullmatch(name))


def may_be_question(name: str, given: Given) -> bool:
    return name in [*map(_root, given.get("question") or ()), *_names("question")]


def assign(
    header: Collection[str], task: TaskSettings, key: str, golds: bool
) -> dict[Role, list[str]]:
    """Each role's columns. A name with dots, such as answers.text, reaches into a nested one.

    There may be no answer column, since messages or scored options can hold the answer.
    """
    given = task.columns
    roles = {role: [*map(column_name, columns or ())] for role, columns in given.items()}
    for role, columns in roles.items():
        for column in columns:
            if column not in header and _root(column) not in header:
                raise ValueError(
                    f"has no {column!r} column, which {key}.{role} names. It has {_list(header)}."
                )
        if len(columns) > 1 and role in ("split", "id", "benchmark"):
            raise ValueError(f"can have one {role} column. Name only one in {key}.{role}.")
    taken = {_root(column) for columns in roles.values() for column in columns}
    free = [name for name in header if name not in taken]
    for role, names in [*_USUAL_NAMES.items(), *_RARER_NAMES.items()]:
        found = [name for name in names.split() if name in free]
        if role in roles or not found:
            continue
        if len(found) > 1 and found[0] != role:
            if role == "id" or (role == "answer" and not golds):
                continue
            raise ValueError(
                f"has {_list(found)}, and any may be the {role}. Choose with +{key}.{role}=NAME."
            )
        roles[role] = found[:1]
    # An `input` beside an `instruction` is only what that instruction is about.
    if "question" not in given and roles.get("question") == ["input"] and "instruction" in free:
        roles["question"] = ["instruction", "input"]
    if "answer" not in roles:  # The right option may be named as one of the choices.
        own = roles.get("choices", [])
        roles["answer"] = [name for name in own if name in _names("answer") and len(own) > 1][:1]
    if "choices" not in roles:
        roles["choices"] = _option_columns(free)
        wrong = [*filter(_WRONG.fullmatch, free)]
        if (
            wrong
            and not roles["choices"]
            and len(roles["answer"]) == 1
            and task.kind in (None, "choice")
        ):
            roles["choices"] = [*roles["answer"], *wrong]
    if not roles.get("question"):
        raise ValueError(missing("question", header, key))
    return {role: columns for role, columns in roles.items() if columns}


def unused(header: Collection[str], roles: Mapping[Role, Sequence[str]]) -> list[str]:
    used = {name for columns in roles.values() for c in columns for name in (c, _root(c))}
    return [name for name in header if name and name not in used]


def missing(role: Role, header: Collection[str], key: str) -> str:
    reference = " If there are no answers, take a member's as the golds with reference=MEMBER."
    return (
        f"has no {role!r} column; it has {_list(header)}. Rename one, or name it with "
        f"+{key}.{role}=NAME.{reference if role == 'answer' else ''}"
    )


def _names(role: Role) -> list[str]:
    return f"{_USUAL_NAMES[role]} {_RARER_NAMES.get(role, '')}".split()


def _option_columns(header: Sequence[str]) -> list[str]:
    """The longest run of two or more names that count up from a, 0 or 1, such as opa, opb."""
    found = {match.groups(): name for name in header if (match := OPTION.fullmatch(name))}
    runs = []
    for prefix in dict.fromkeys(prefix for prefix, _ in found):
        for marks in (LETTERS.lower(), map(str, range(26)), map(str, range(1, 27))):
            names = [found.get((prefix, mark)) for mark in marks]
            runs.append([str(name) for name in names[: [*names, None].index(None)]])
    return longest if len(longest := max(runs, key=len, default=[])) > 1 else []


def _root(column: str) -> str:
    return column_name(column).partition(".")[0]


def _list(names: Collection[str]) -> str:
    return ", ".join([name for name in names if name][:20]) or "none"
