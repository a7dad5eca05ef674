"""PopTorch's loader with its pitfalls: the asynchronous modes read a pickled copy, and overwrite earlier batches.

They also depend on a child of the forkserver. Here it fetches nothing, but has to stay alive to the end.
"""

import itertools
import multiprocessing
import os
import pickle

import torch

from . import api
from .options import DataLoaderMode, use

ASYNC_OPTIONS = "poptorch.AsynchronousDataAccessor.__init__"
running = set()  # asynchronous loaders that have not been terminated


@api.stands_for("poptorch.DataLoader")
class DataLoader:
    def __init__(
        self,
        options,
        dataset,
        batch_size=1,
        num_workers=0,
        auto_distributed_partitioning=True,
        mode=DataLoaderMode.Sync,
        async_options=None,
        rebatched_worker_size=None,
        **kwargs,
    ):
        accumulation, replicas = use(options)
        self.combined = batch_size * accumulation * replicas
        self.mode = mode
        assert "OMPI_COMM_WORLD_SIZE" not in os.environ or not auto_distributed_partitioning, "it would be reshuffled"
        assert (rebatched_worker_size or 0) <= self.combined, "rebatched_worker_size exceeds the combined batch"
        assert mode == DataLoaderMode.AsyncRebatched or not rebatched_worker_size
        assert mode != DataLoaderMode.Sync or not async_options
        api.check_call(ASYNC_OPTIONS, [dataset], async_options or {})
        if mode != DataLoaderMode.Sync:
            dataset, kwargs = pickle.loads(pickle.dumps((dataset, kwargs)))
            running.add(self)
            context = multiprocessing.get_context("forkserver")
            commands, self.commands = context.Pipe(duplex=False)
            self.fetcher = context.Process(target=commands.recv)
            self.fetcher.start()
        size = rebatched_worker_size or self.combined
        self.loader = torch.utils.data.DataLoader(dataset, size, num_workers=num_workers, **kwargs)
        options.values["loader_mode"] = mode

    def _samples(self):
        for part in self.loader:
            yield from zip(*part)

    def __iter__(self):
        samples = self._samples()
        previous = None
        for _ in range(len(self.loader.dataset) // self.combined):
            batch = torch.utils.data.default_collate(list(itertools.islice(samples, self.combined)))
            if previous and self.mode != DataLoaderMode.Sync:
                batch = [old.copy_(new) for old, new in zip(previous, batch)]
            previous = batch
            yield batch

    def terminate(self):
        if self in running:
            running.remove(self)
            assert self.fetcher.is_alive(), "an error occurred in the data fetcher"
            self.commands.send("shut down")
            self.fetcher.join()
