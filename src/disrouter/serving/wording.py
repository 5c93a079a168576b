"""Words a live question as the run worded its own, since agents know only that form."""

import re
from dataclasses import replace

from disrouter.artifacts.cascade_file import CascadeConfig, TaskWording
from disrouter.errors import InputError
from disrouter.tasks.options import at_end_of
from disrouter.types import Kind, Query

_LABEL = r"(?:^|\n)[ \t]*(?:{}):\s*"
_QUESTION_LABEL = re.compile(_LABEL.format("question|q"), re.IGNORECASE)
_PASSAGE_LABEL = re.compile(_LABEL.format("passage|context|text|article|story"), re.IGNORECASE)
_PARAGRAPH_END = re.compile(r"\n\s*\n")


def worded(config: CascadeConfig, query: Query, kind: Kind | None, task: str | None) -> Query:
    """The query with its kind, instruction and system prompt."""
    if task is not None and task not in config.tasks:
        raise InputError(f"The run has no task {task!r}. Choose from {', '.join(config.tasks)}.")
    tasks = [task] if task else list(config.tasks)
    wordings = {config.tasks[name] for name in tasks}
    wording = wordings.pop() if len(wordings) == 1 else TaskWording()
    if not kind:
        kind = "choice" if query.choices else _usual_kind(config, tasks)
    return replace(query, kind=kind, instruction=wording.instruction, system=wording.system)


def with_options_apart(config: CascadeConfig, query: Query) -> Query:
    """Takes lettered lines at the question's end for its options, if the run's had options."""
    choice_tasks = [name for name, kind in config.kinds.items() if kind == "choice"]
    had_options = any(
        name in config.open_kinds and "choice" not in config.open_kinds[name]
        for name in choice_tasks
    )
    if query.choices or not had_options:
        return query
    question, options = at_end_of(query.question)
    return replace(query, question=question, choices=options)


def with_passage_apart(config: CascadeConfig, query: Query, task: str | None) -> Query:
    """Moves a passage that came inside the question to where the run's prompts have it."""
    tasks = [task] if task else list(config.tasks)
    if query.choices:
        alike = [name for name in tasks if config.kinds.get(name) == "choice"]
    else:
        alike = [name for name in tasks if query.kind in config.open_kinds.get(name, ())]
    had_passages = any(config.passage_shares.get(name) for name in alike or tasks)
    if query.context or not had_passages:
        return query
    parts = _split_at_a_label(query.question) or _split_at_a_blank_line(query.question)
    if not parts:
        return query
    passage, question = parts
    return replace(
        query,
        question=_unlabelled(_QUESTION_LABEL, question),
        context=_unlabelled(_PASSAGE_LABEL, passage),
    )


def _usual_kind(config: CascadeConfig, tasks: list[str]) -> Kind:
    """For a question with no options: the kind of all the tasks, if they have only one."""
    kinds: set[Kind] = set()
    for name in tasks:
        if name not in config.kinds:
            continue
        # Formats 1 to 3 have one kind for a task, and do not say whether it had options.
        open_kinds = config.open_kinds.get(name, {config.kinds[name]} - {"choice"})
        kinds |= set(open_kinds) or {"span"}
    return kinds.pop() if len(kinds) == 1 else "span"


def _split_at_a_label(text: str) -> tuple[str, str] | None:
    """A message's passage and question, where a label stands before the later of the two."""
    question_labels = list(_QUESTION_LABEL.finditer(text))
    passage_label = _PASSAGE_LABEL.search(text)
    if question_labels:
        label = question_labels[-1]
        before = text[: label.start()]
        is_passage_later = passage_label and passage_label.start() > label.start()
        if before.strip() and not is_passage_later:
            return before, text[label.end() :]
    if passage_label:
        before = text[: passage_label.start()]
        if before.strip():
            return text[passage_label.end() :], before
    return None


def _split_at_a_blank_line(text: str) -> tuple[str, str] | None:
    """A message's passage and question, where the question is its first or last paragraph."""
    breaks = list(_PARAGRAPH_END.finditer(text))
    if not breaks:
        return None
    paragraphs = _PARAGRAPH_END.split(text)
    asks = [paragraph.strip().endswith("?") for paragraph in paragraphs]
    if asks[0] and not asks[-1]:
        return text[breaks[0].end() :], paragraphs[0]
    cut = breaks[-1]
    # A question may be followed by an instruction, such as "Be brief."
    if len(paragraphs) > 2 and asks[-2] and not asks[-1]:
        cut = breaks[-2]
    return text[: cut.start()], text[cut.end() :]


def _unlabelled(label: re.Pattern[str], text: str) -> str:
    text = text.strip()
    found = label.match(text)
    return text[found.end() :] if found else text
