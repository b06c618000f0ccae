import torch
from torch import nn

import expkit as ek


class Report(ek.Callback):
    def on_epoch_end(self, job, model):
        job.log_text("report", f"step {job.step}")


def train(job):
    points = torch.randn(16, 2)
    data = torch.utils.data.TensorDataset(points, (points[:, 0] > 0).long())
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 2))
    return ek.fit(job, model=model, train_data=data, val_data=data, callbacks=[Report()])
