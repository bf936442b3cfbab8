"""A training loop that its DataLoader starves."""

import torch


class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return 240

    def __getitem__(self, index):
        sum(range(1_000_000))
        return torch.rand(8)


def train(model):
    for batch in torch.utils.data.DataLoader(Pictures(), batch_size=8, num_workers=2):
        model(batch).sum().backward()


train(torch.nn.Linear(8, 1))
