"""A DeepSpeed stage 2 script that knows nothing of expkit."""

import argparse

import deepspeed
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
args = parser.parse_args()
deepspeed.init_distributed("gloo")
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
config = {
    "train_batch_size": 8,
    "zero_optimization": {"stage": 2},
    "tensorboard": {"enabled": True, "output_path": "tb"},
}
engine, *_ = deepspeed.initialize(
    args=args, model=model, optimizer=torch.optim.Adam(model.parameters(), 0.01), config=config
)
for _ in range(10):
    engine.backward(engine(torch.ones(4, 4)).square().mean())
    engine.step()
engine.save_checkpoint("saved")
