"""The one exception that means "the input is at fault", and helpers that word it."""

from collections.abc import Collection


class InputError(ValueError):
    """Bad input. The message names the cause; commands and pages show it with no traceback."""


class NotFinite(InputError):
    """The model computed an infinite or NaN value."""


def check_choice(what: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        listed = ", ".join(map(str, choices))
        raise InputError(f"Unknown {what} {value!r}. Choose from: {listed}.")


def check_range(what: str, value: float, low: float, high: float | None = None) -> None:
    if not (value >= low and (high is None or value <= high)):
        allowed = f"at least {low:,}" if high is None else f"between {low:,} and {high:,}"
        raise InputError(f"{what} must be {allowed}, not {value}.")


def check_pairing(option: str, is_given: object, partner: str, has_partner: object) -> None:
    """An option that would have no effect is a mistake, and must not pass in silence."""
    if is_given and not has_partner:
        raise InputError(f"{option} goes with {partner}.")


def check_text(what: str, value: object) -> None:
    if not isinstance(value, str):
        raise InputError(f"{what} must be one string, not a {type(value).__name__}.")


def excerpt(text: str, length: int = 40) -> str:
    """Quote enough of a user's text for them to find it."""
    return repr(text if len(text) <= length else text[:length] + "…")
