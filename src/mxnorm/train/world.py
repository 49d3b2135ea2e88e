"""The processes that torchrun started, or this process alone."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple, cast

import torch
import torch.distributed as dist

from ..utils.errors import UserError

# PyTorch's default for NCCL. A rank that hangs fails the job after this long.
COLLECTIVE_TIMEOUT = timedelta(minutes=10)
# For waiting on the CPU while rank 0 tokenizes or exports. Gloo reports a dead peer at once.
RANK_ZERO_TIMEOUT = timedelta(days=7)
_VISIBILITY_TIMEOUT_SECONDS = 5


class World(NamedTuple):
    rank: int
    size: int
    device: torch.device
    control_group: dist.ProcessGroup | None = None  # Gloo, with RANK_ZERO_TIMEOUT.

    def run_on_rank_zero(self, function: Callable[[], object]) -> None:
        """The other ranks wait for `function`, and raise its error too."""
        message = None
        try:
            if self.rank == 0:
                function()
        except (UserError, OSError) as error:
            message = str(error)
        if (message := self._gather_objects(message)[0]) is not None:
            raise UserError(message)

    def check_shared_directory(self, directory: Path) -> None:
        """Raise `UserError` on all ranks unless each of them sees a file that rank 0 creates in `directory`."""
        if self.size == 1:
            return
        marker = directory / self._gather_objects(f".mxnorm-{uuid.uuid4().hex}")[0]
        self.run_on_rank_zero(marker.touch)
        is_visible = self._gather_objects(_wait_for_file(marker))
        self.run_on_rank_zero(marker.unlink)
        if not all(is_visible):
            rank = is_visible.index(False)
            raise UserError(f"--out must be a directory that all nodes share: rank {rank} cannot see rank 0's files")

    def reduce_mean(self, values: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values / self.size

    def _gather_objects[T](self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control_group)
        return values


def _wait_for_file(path: Path) -> bool:
    deadline = time.monotonic() + _VISIBILITY_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        # Opening a directory makes an NFS client revalidate its cached entries.
        for directory in (path.parent.parent, path.parent):
            with suppress(OSError):
                os.scandir(directory).close()
        if path.exists():
            return True
        time.sleep(0.2)
    return False


@contextmanager
def join_world(device_type: str) -> Iterator[World]:
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device = torch.device("cuda", local_rank) if device_type == "cuda" else torch.device("cpu")
    if device_type == "cuda":
        if local_rank >= torch.cuda.device_count():
            raise UserError(f"local rank {local_rank} has no GPU: there are {torch.cuda.device_count()}")
        torch.cuda.set_device(device)
    if size == 1:
        yield World(rank, size, device)
        return
    dist.init_process_group("cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo", timeout=COLLECTIVE_TIMEOUT)
    try:
        control_group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=RANK_ZERO_TIMEOUT))
        yield World(rank, size, device, control_group)
    finally:
        dist.destroy_process_group()
