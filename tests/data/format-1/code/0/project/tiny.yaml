data: {batch_size: 4}
optim: {_target_: torch.optim.SGD, lr: 0.1, momentum: 0.9, schedule: {kind: constant}}
train: {steps: 4}
run: {entry: "tiny.py:train", nproc: 2, threads: 1, devices: cpu}
