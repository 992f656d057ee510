"""How options are declared: as a dataclass, whose fields may be annotated with a `Flag`."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial, wraps
from inspect import get_annotations, signature
from typing import Any, ClassVar, Concatenate, NamedTuple, get_args


@dataclass(frozen=True)
class Flag:
    """How an option appears on the command line. A field without one is for Python alone."""

    help: str = ""
    typed: object = None  # its type there, where that is narrower than in Python
    shown: str | None = None  # the default in words, where its value says too little
    panel: str | None = None  # of the help
    name: str | None = None  # where it is not the field's
    metavar: str | None = None
    is_argument: bool = False  # it is given with no flag before it
    is_negatable: bool = False  # False has a flag of its own, `--no-...`
    names_files: bool = False  # in Python, a list of strings may be the texts themselves
    is_recorded: bool = True  # in the manifest's options


class FlaggedField(NamedTuple):
    flag: Flag
    default: object
    python_type: object


def flagged_fields(group: Any) -> dict[str, FlaggedField]:
    """A dataclass's own fields come before those that it inherits."""
    found = {}
    own = get_annotations(group)
    for field in sorted(fields(group), key=lambda each: each.name not in own):
        match get_args(field.type):
            case python_type, Flag() as flag:
                found[field.name] = FlaggedField(flag, field.default, python_type)
    return found


@dataclass(frozen=True)
class Options:
    """A subclass that states a `kind` declares the options of that kind of result."""

    of_kind: ClassVar[dict[str, type["Options"]]] = {}

    def __init_subclass__(cls, kind: str = "") -> None:
        if kind:
            Options.of_kind[kind] = cls

    def recorded(self, **settled: object) -> dict[str, object]:
        """For a manifest. `settled` holds what the run made of an option, such as files' names."""
        names = [name for name, each in flagged_fields(type(self)).items() if each.flag.is_recorded]
        return {name: getattr(self, name) for name in names} | settled

    def any_given(self, *names: str) -> bool:
        """Whether one of these options differs from its default."""
        defaults = {field.name: field.default for field in fields(self)}
        return any(getattr(self, name) != defaults[name] for name in names)


def with_options[**Keywords, Declared, First, Returned](
    declaration: Callable[Keywords, Declared],
) -> Callable[
    [Callable[[First, Declared], Returned]], Callable[Concatenate[First, Keywords], Returned]
]:
    """Callers of `function(model, options)` give the declaration's fields as its arguments."""
    return partial(_spread, declaration)


def with_only_options[**Keywords, Declared, Returned](
    declaration: Callable[Keywords, Declared],
) -> Callable[[Callable[[Declared], Returned]], Callable[Keywords, Returned]]:
    """Likewise, for a function that takes no model."""
    return partial(_spread, declaration)


def _spread(declaration: Callable[..., object], function: Callable[..., object]) -> Any:
    *leading, _ = signature(function).parameters.values()
    parameters = [*leading, *signature(declaration).parameters.values()]
    spread = signature(function).replace(parameters=parameters)

    @wraps(function)
    def called(*args: object, **kwargs: object) -> object:
        given = spread.bind(*args, **kwargs).arguments
        models = [given.pop(each.name) for each in leading]
        return function(*models, declaration(**given))

    called.__signature__ = spread  # type: ignore[attr-defined]
    return called
