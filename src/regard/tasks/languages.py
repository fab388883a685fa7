"""Which languages a model translates between, and how each side's text becomes tokens."""

from dataclasses import replace

from regard.data.words import check_text
from regard.errors import RegardError
from regard.spec import Task
from regard.spec.languages import language_marks, matching, short_code
from regard.tasks.runtime import Runtime

Languages = tuple[str | None, str | None]


def translation_task(runtime: Runtime, source: str | None, target: str | None) -> Task:
    """The model's one language pair that fits what was asked for."""
    runtime.require("translate")
    fitting = fitting_tasks(runtime, source, target)
    if len(fitting) == 1:
        return fitting[0]
    pairs = ", ".join(f"{task.source or 'any'} to {task.target or 'several'}" for task in _translations(runtime))
    if fitting:
        raise RegardError(f"Say which languages to translate between. This model has: {pairs}.")
    raise RegardError(
        f"This model does not translate {source or 'anything'} to {target or 'anything'}. It has: {pairs}."
    )


def task_for(runtime: Runtime, languages: Languages | None) -> Task | None:
    """The same for a `languages` argument, if one was given."""
    if languages is not None and not (isinstance(languages, tuple | list) and len(languages) == 2):
        raise RegardError(f"`languages` is a pair such as ('en', 'de'), not {languages!r}.")
    return translation_task(runtime, *languages) if languages else None


def fitting_tasks(runtime: Runtime, source: str | None, target: str | None) -> list[Task]:
    """Each with its languages settled. A side for which the model names no language takes any."""
    source, target = (None if code is None else check_text(code) for code in (source, target))
    return [
        _settled(runtime, task, source, target)
        for task in _translations(runtime)
        if _fits(source, task.source) and (task.marks or _fits(target, task.target))
    ]


def offered_pairs(runtime: Runtime) -> list[Languages]:
    """For a menu. Where any two of many languages go together, it has those into and out of English."""
    pairs: list[Languages] = []
    for task in _translations(runtime):
        codes = sorted(language_marks(runtime.tokenizer.control_tokens)) if task.marks else []
        if task.marks == "both":
            english = next(iter(matching("en", codes) or codes), None)
            pairs += [pair for code in codes if code != english for pair in ((english, code), (code, english))]
        else:
            pairs += [(task.source, code) for code in codes] or [(task.source, task.target)]
    return pairs


def sides(runtime: Runtime, task: Task | None = None) -> tuple[Runtime, Runtime]:
    """What tokenises sources, and what tokenises targets: each with its own pieces, and its language's mark."""
    if (source := runtime.optional_tokenizer) is None:
        return runtime, runtime
    target = source.target_side if runtime.spec.kind == "encoder-decoder" else source
    if task and task.lead:
        opening, end = [choices[0] for choices in task.decoding.opening], runtime.usage.end_tokens[:1]
        source, target = source.with_frame(task.lead, end), target.with_frame(opening, end)
    return replace(runtime, optional_tokenizer=source), replace(runtime, optional_tokenizer=target)


def _translations(runtime: Runtime) -> list[Task]:
    return [task for task in runtime.usage.tasks if task.name == "translation"]


def _fits(asked: str | None, known: str | None) -> bool:
    return not asked or not known or short_code(asked) == short_code(known)


def _settled(runtime: Runtime, task: Task, source: str | None, target: str | None) -> Task:
    if task.marks:
        marks = language_marks(runtime.tokenizer.control_tokens)
        target = _offered(target or (task.target if len(marks) > 1 else next(iter(marks), None)), list(marks), "into")
        task = replace(task, target=None, lead=(marks[target],))
        if task.marks == "both":
            source, opening = _offered(source, list(marks), "from"), (task.lead,)
            task = replace(task, lead=(marks[source],), decoding=replace(task.decoding, opening=opening))
    source, target = (code and short_code(code) for code in (source, target))
    return replace(task, source=task.source or source, target=task.target or target, marks=None)


def _offered(code: str | None, offered: list[str], direction: str) -> str:
    fitting = matching(code, offered) if code else offered
    if code and len(fitting) == 1:
        return fitting[0]
    problem = (
        f"Say which language to translate {direction}"
        if fitting
        else f"This model does not translate {direction} {code}"
    )
    raise RegardError(f"{problem}. It has: {', '.join(sorted(fitting or offered)) or 'no language tokens'}.")
