"""Runs a function in real processes, joined by gloo on the loopback interface."""

import datetime
import multiprocessing
import os

import torch
import torch.distributed as dist


def _rank_main(function, rank, world, store_path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    store = dist.FileStore(store_path, world)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
    # The ranks draw alike, so each knows the inputs of all.
    torch.manual_seed(0)
    function(rank, world)
    dist.barrier()
    dist.destroy_process_group()


def run_ranks(function, world, folder):
    """Calls function(rank, world) in each. A rank that fails prints its traceback."""
    # Forking spares each rank the import of torch.
    context = multiprocessing.get_context("fork")
    store = str(folder / "store")
    ranks = [
        context.Process(target=_rank_main, args=(function, rank, world, store))
        for rank in range(world)
    ]
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(300)
        assert [process.exitcode for process in ranks] == [0] * world
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()
