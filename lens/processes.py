"""The processes that `torchrun` started. Only tensors pass between them: nothing is pickled."""

import atexit
import os
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta

import torch
from jaxtyping import Float
from torch import Tensor, distributed

from layerscope.models.errors import InputError

# A fast process waits for the slowest one's whole share. One that dies closes its connections.
_PATIENCE = timedelta(days=14)
_TIME_TO_JOIN = timedelta(minutes=20)  # the others may still be loading the model
_TORCHRUN_VARIABLES = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    size: int = 1
    group: "distributed.ProcessGroup | None" = None

    def check_same(self, key: bytes) -> None:
        if self.size > 1:
            own = torch.tensor(list(key))
            everyone = [own.clone() for _ in range(self.size)]
            distributed.all_gather(everyone, own, self.group)
            if any(not other.equal(own) for other in everyone):
                raise InputError("The processes differ in their weights, data or options.")

    def summed(self, values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """Over all processes, and for each of them."""
        if self.size > 1:
            distributed.all_reduce(values, group=self.group)
        return values

    def send_to_first(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            distributed.send(tensor.cpu(), 0, self.group)

    def receive(self, rank: int, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            received = tensor.cpu()
            distributed.recv(received, rank, self.group)
            tensor.copy_(received)

    def wait(self) -> None:
        if self.size > 1:
            distributed.barrier(self.group)


def joined_processes(is_wanted: bool) -> Processes:
    """Gloo serves GPUs too: results cross once, at the end."""
    is_launched = os.environ.keys() >= _TORCHRUN_VARIABLES and os.environ["WORLD_SIZE"] != "1"
    if not (is_wanted and (is_launched or distributed.is_initialized())):
        return Processes()
    # The default group stays, since making it twice in one process can hang.
    if not distributed.is_initialized():
        try:
            distributed.init_process_group("gloo", timeout=_TIME_TO_JOIN)
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"The other processes of WORLD_SIZE={os.environ['WORLD_SIZE']} did not join. To "
                "work alone, unset that variable."
            ) from error
        atexit.register(distributed.destroy_process_group)
    group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    assert isinstance(group, distributed.ProcessGroup)  # every process is a member
    return Processes(distributed.get_rank(), distributed.get_world_size(), group)
