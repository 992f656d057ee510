"""Making a command of a function whose parameters are dataclasses of options."""

from collections.abc import Callable
from dataclasses import MISSING, fields
from functools import wraps
from inspect import Parameter, Signature, signature
from types import NoneType
from typing import Annotated, Any, get_args

import typer

from layerscope.options.declaring import FlaggedField, flagged_fields

app = typer.Typer(
    help="Record, probe, ablate and browse the inside of a Transformer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def command(function: Callable[..., None]) -> None:
    """Groups that have a field of the same name, such as `workspace`, share one flag."""
    groups = {name: each.annotation for name, each in signature(function).parameters.items()}
    flags = {
        name: each for group in groups.values() for name, each in flagged_fields(group).items()
    }

    @wraps(function)
    def regrouped(**given: Any) -> None:
        values = {name: _as_in_python(flags[name], value) for name, value in given.items()}

        def filled(group: Any) -> object:
            own = {field.name for field in fields(group)}
            return group(**{name: value for name, value in values.items() if name in own})

        function(**{name: filled(group) for name, group in groups.items()})

    # This is what Typer reads.
    parameters = [_parameter(name, each) for name, each in flags.items()]
    regrouped.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    regrouped.__annotations__ = {each.name: each.annotation for each in parameters}
    app.command()(regrouped)


def _parameter(name: str, field: FlaggedField) -> Parameter:
    flag, default, python_type = field
    typed: Any = flag.typed or (list[str] | None if flag.names_files else python_type)
    if default in (MISSING, ()):
        default = None if NoneType in get_args(typed) else Parameter.empty
    shown: dict[str, Any] = {
        "help": flag.help,
        "show_default": flag.shown or True,
        "metavar": flag.metavar,
        "rich_help_panel": flag.panel,
    }
    word = flag.name or name.replace("_", "-")
    spelling = f"--{word}/--no-{word}" if flag.is_negatable else f"--{word}"
    described = typer.Argument(**shown) if flag.is_argument else typer.Option(spelling, **shown)
    return Parameter(
        name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[typed, described]
    )


def _as_in_python(field: FlaggedField, value: Any) -> object:
    from layerscope.data.sources import FileName

    if value in (None, []):
        return None if field.default is MISSING else field.default
    return list(map(FileName, value)) if field.flag.names_files else value
