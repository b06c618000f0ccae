"""A DDP script as torchrun's users write it. It knows nothing of expkit."""

import argparse
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.tensorboard import SummaryWriter

NOTES = open("notes.txt", "a")  # noqa: SIM115 (it is never closed)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--local_rank", type=int)
    parser.add_argument("--out", default="out")
    parser.add_argument("--then", default="end")
    parser.add_argument("--nproc")
    args = parser.parse_args()
    assert not dist.is_initialized()
    dist.init_process_group("gloo")
    NOTES.write(str(torch.rand(1).item()) + "\n")
    print("given", args.local_rank, args.nproc, os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"])
    torch.manual_seed(rank := dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    writer = SummaryWriter(args.out) if rank == 0 else None
    for step in range(1, 11):
        loss = model(torch.randn(8, 4)).square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        if writer:
            writer.add_scalar("train/loss", loss.item(), step)
    if writer:
        torch.save({"model": model.state_dict(), "args": args}, f"{args.out}/step_10.pt")
    dist.barrier()
    if args.then == "wait":
        signal.signal(signal.SIGTERM, lambda *_: (torch.save({}, f"{args.out}/last{rank}"), sys.exit(1)))
        print("waiting")
        time.sleep(3600)
    if args.then != "end" and rank == 1:
        sys.exit(3) if args.then == "exit" else {}["planted"]
    dist.barrier()
    if writer:
        writer.close()


if __name__ == "__main__":
    main()
