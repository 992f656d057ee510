"""What every public function does first with its arguments."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, Protocol, runtime_checkable

import numpy as np
import torch

from layerscope.models.checkpoints.loading import AnyModel, as_decoder
from layerscope.models.decoder import Decoder
from layerscope.models.layers import without_autocast


@runtime_checkable
class TakesAnyModel[**Arguments, Returned](Protocol):
    def __call__(
        self, model: AnyModel, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Returned: ...


def public[**Arguments, Returned](
    function: Callable[Arguments, Returned],
) -> Callable[Arguments, Returned]:
    """NumPy's scalars become Python's, and the caller's inference mode is left: its tensors cannot
    serve the gradients that screening and training take."""

    @wraps(function)
    def called(*args: Any, **kwargs: Any) -> Returned:
        options: dict[str, Any] = {name: _plain(value) for name, value in kwargs.items()}
        has_grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(has_grad):
            return function(*map(_plain, args), **options)

    return called


def takes_any_model[**Arguments, Returned](
    function: Callable[Concatenate[Decoder, Arguments], Returned],
) -> TakesAnyModel[Arguments, Returned]:
    """A `public` function whose model may also be a name or a model of `transformers`."""

    @public
    @wraps(function)
    def called(model: Any, *args: Any, **kwargs: Any) -> Returned:
        return function(as_decoder(model), *args, **kwargs)

    return called


def experiment[**Arguments, Returned](
    function: Callable[Concatenate[Decoder, Arguments], Returned],
) -> TakesAnyModel[Arguments, Returned]:
    """Its result states the model's dtype, so the caller's autocast must not bring in another."""

    @wraps(function)
    def called(model: Decoder, /, *args: Any, **kwargs: Any) -> Returned:
        with without_autocast(model.device):
            return function(model, *args, **kwargs)

    return takes_any_model(called)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
