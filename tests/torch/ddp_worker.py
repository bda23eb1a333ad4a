"""One of two processes. It takes half of the batch, and saves the gradients that it ends with."""

import os
import sys
from pathlib import Path

import torch

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
model, x = torch.load(folder / "job", weights_only=False)
parallel = torch.nn.parallel.DistributedDataParallel(model)
parallel(x.chunk(2)[rank]).square().mean().backward()
torch.save([parameter.grad for parameter in model.parameters()], folder / str(rank))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
