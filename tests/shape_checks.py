"""Checking every annotation of the source, with its shapes, at run time.

A check costs more than a tiny model's layer, so in each test a function's first calls are checked.
"""

import inspect
from collections import Counter
from functools import cache, wraps

import jaxtyping

_CHECKED_CALLS = 12
_jaxtyped = jaxtyping.jaxtyped
calls = Counter()


def install(packages):
    jaxtyping.jaxtyped = _checking_first_calls
    checker = "beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True))"
    jaxtyping.install_import_hook(packages, checker)


def _checking_first_calls(typechecker):
    def decorate(function):
        if not inspect.isfunction(function):
            return _jaxtyped(function, typechecker=typechecker)
        checked = cache(lambda: _jaxtyped(function, typechecker=typechecker))

        @wraps(function)
        def called(*args, **kwargs):
            calls[function.__code__] += 1
            is_checked = calls[function.__code__] <= _CHECKED_CALLS
            return (checked() if is_checked else function)(*args, **kwargs)

        return called

    return decorate
