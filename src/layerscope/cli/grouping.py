"""Commands that take a dataclass of options, whose fields become flags."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    groups: dict[str, Any] = {}
    flags: list[Parameter] = []
    for name, parameter in signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flags += signature(groups[name]).parameters.values()
        else:
            flags.append(parameter)

    @wraps(command)
    def regrouped(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    # This is what Typer reads.
    keywords = [flag.replace(kind=Parameter.KEYWORD_ONLY) for flag in flags]
    regrouped.__signature__ = Signature(keywords)  # type: ignore[attr-defined]
    regrouped.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return regrouped
