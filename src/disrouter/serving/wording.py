"""Words a live question as the run worded its own, since agents know only that form."""

import re
from dataclasses import replace

from disrouter.errors import InputError
from disrouter.serving.config import CascadeConfig, TaskWording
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
    kind = kind or ("choice" if query.choices else _usual_kind(config, tasks))
    return replace(query, kind=kind, **dict(wording))


def with_options_apart(config: CascadeConfig, query: Query) -> Query:
    """Takes lettered lines at the question's end for its options, if the run's had options."""
    if query.choices or not any(
        kind == "choice" and "choice" not in config.open_kinds.get(name, [kind])
        for name, kind in config.kinds.items()
    ):
        return query
    question, options = at_end_of(query.question)
    return replace(query, question=question, choices=options)


def with_passage_apart(config: CascadeConfig, query: Query, task: str | None) -> Query:
    """Moves a passage that came inside the question to where the run's prompts have it."""
    tasks = [task] if task else list(config.tasks)
    has_options = bool(query.choices)
    alike = [
        name
        for name in tasks
        if (
            config.kinds.get(name) == "choice"
            if has_options
            else query.kind in config.open_kinds.get(name, ())
        )
    ]
    shares = [config.passage_shares.get(name, 0.0) for name in alike or tasks]
    if query.context or not any(shares):
        return query
    passage, question = _split(query.question)
    return replace(query, question=question, context=passage)


def _usual_kind(config: CascadeConfig, tasks: list[str]) -> Kind:
    """For a question with no options: the kind of all the tasks, if they have only one."""
    kinds: set[Kind] = set()
    for name in (name for name in tasks if name in config.kinds):
        # Formats 1 to 3 have one kind for a task, and do not say whether it had options.
        own = config.open_kinds.get(name, {config.kinds[name]} - {"choice"})
        kinds |= set(own) or {"span"}
    return kinds.pop() if len(kinds) == 1 else "span"


def _split(text: str) -> tuple[str, str]:
    """A message's passage and question, in either order, where a label or blank line parts them."""
    asked, given = (list(label.finditer(text)) for label in (_QUESTION_LABEL, _PASSAGE_LABEL))
    if (
        asked
        and text[: asked[-1].start()].strip()
        and not (given and given[0].start() > asked[-1].start())
    ):
        passage, question = text[: asked[-1].start()], text[asked[-1].end() :]
    elif given and text[: given[0].start()].strip():
        question, passage = text[: given[0].start()], text[given[0].end() :]
    else:
        breaks = list(_PARAGRAPH_END.finditer(text))
        if not breaks:
            return "", text
        parts = [part.strip() for part in _PARAGRAPH_END.split(text)]
        # A question may be followed by an instruction, such as "Be brief."
        asks = [part.endswith("?") for part in parts]
        cut = breaks[-2] if len(parts) > 2 and asks[-2] and not asks[-1] else breaks[-1]
        passage, question = text[: cut.start()], text[cut.end() :]
        if asks[0] and not asks[-1]:
            question, passage = parts[0], text[breaks[0].end() :]
    return _unlabelled(_PASSAGE_LABEL, passage), _unlabelled(_QUESTION_LABEL, question)


def _unlabelled(label: re.Pattern[str], text: str) -> str:
    found = label.match(text := text.strip())
    return text[found.end() :] if found else text
