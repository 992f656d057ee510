"""Checking every annotation of the source, with its shapes, at run time.

A check costs more than a tiny model's layer, so in each test a function's first calls are checked.
jaxtyping's own import hook has no such limit, and does not run on Python 3.15.
"""

import ast
import sys
from collections import Counter
from functools import cache, wraps
from importlib.machinery import PathFinder, SourceFileLoader

from beartype import BeartypeConf, beartype
from jaxtyping import jaxtyped

_CHECKED_CALLS = 12
_CHECKER = beartype(conf=BeartypeConf(is_pep484_tower=True))
calls = Counter()


def checking_first_calls(function):
    checked = cache(lambda: jaxtyped(function, typechecker=_CHECKER))

    @wraps(function)
    def called(*args, **kwargs):
        calls[function.__code__] += 1
        is_checked = calls[function.__code__] <= _CHECKED_CALLS
        return (checked() if is_checked else function)(*args, **kwargs)

    return called


class _DecoratingLoader(SourceFileLoader):
    def exec_module(self, module):
        tree = ast.parse(self.get_source(self.name))
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                decorator = ast.Name("checking_first_calls", ast.Load())
                node.decorator_list.append(ast.copy_location(decorator, node))
        module.checking_first_calls = checking_first_calls
        exec(compile(tree, self.path, "exec"), vars(module))


def install(packages):
    class Finder:
        @staticmethod
        def find_spec(name, path, target=None):
            spec = PathFinder.find_spec(name, path) if name.startswith(tuple(packages)) else None
            if spec:
                spec.loader = _DecoratingLoader(name, spec.origin)
            return spec

    sys.meta_path.insert(0, Finder)
