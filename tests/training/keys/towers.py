"""A small model with what makes sharding hard, and its training in plain PyTorch."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import default_collate

STEPS = [range(11), range(11, 18), range(18, 24)]  # In four passes on three ranks, some stand in.


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(5), nn.Linear(5, 7), nn.Linear(7, 5)
        self.dropout = nn.Dropout(dropout)

    def forward(self, inputs):
        return inputs + self.down(self.dropout(self.up(self.norm(inputs)).tanh()))


class Towers(nn.Module):
    """Its first parameter has no dimensions, its head is tied, and no size divides evenly."""

    def __init__(self, num_classes=3, dropout=0.0):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.stem, self.text = nn.Linear(4, 5), nn.Embedding(num_classes, 5)
        self.blocks = nn.ModuleList([Block(dropout), Block(dropout)])
        self.gate, self.head = nn.Linear(5, 1), nn.Linear(5, num_classes, bias=False)
        self.head.weight = self.text.weight
        self.init_weights()

    @torch.no_grad()
    def init_weights(self):
        for number, parameter in enumerate(self.parameters(), 1):
            values = torch.arange(parameter.numel(), device="cpu").mul(number).add(1).sin() / 2
            parameter.copy_(values.view(parameter.shape))

    def features(self, numbers):
        features = self.stem(
            torch.sin(numbers[:, None] * torch.arange(1, 5, device=numbers.device))
        )
        for block in self.blocks:
            features = block(features)
        return features * self.gate(features).sigmoid()

    def forward(self, numbers):
        return self.head(self.features(numbers)) * self.scale


def encode(model, batch):
    numbers, labels = batch
    return (
        normalize(model.features(numbers)),
        normalize(model.text(labels)),
        labels,
        model.scale.exp(),
    )


class Contrastive(nn.Module):
    """A loss in which every row meets every other, with parameters of its own."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.ones(5))
        self.bias = nn.Parameter(torch.tensor(0.2))

    def forward(self, images, texts, labels, scale):
        scores = scale * (images * self.weights) @ texts.T + self.bias * (labels[:, None] == labels)
        own = torch.arange(len(scores), device=scores.device)
        loss = cross_entropy(scores, own) + cross_entropy(scores.T, own)
        return {"loss": loss, "acc": (labels[scores.argmax(1)] == labels).float().mean()}


CONTRASTIVE = {"model": Towers, "encode": encode, "global_loss": Contrastive}


def batch_of(numbers):
    return default_collate([(torch.tensor(float(number)), number % 3) for number in numbers])


def by_hand(steps, contrastive=False, optimizer=None, clip=None, model=None):
    """Return the model, the loss, and the weights after each step."""
    model, loss, history = model or Towers(), Contrastive(), []
    parameters = [*model.parameters(), *loss.parameters()]
    optimizer = (optimizer or (lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9)))(parameters)
    for numbers in steps:
        batch = batch_of(numbers)
        optimizer.zero_grad()
        if contrastive:
            loss(*encode(model, batch))["loss"].backward()
        else:
            cross_entropy(model(batch[0]), batch[1]).backward()
        if clip:
            nn.utils.clip_grad_norm_(parameters, clip)
        optimizer.step()
        history.append({name: value.clone() for name, value in model.state_dict().items()})
    return model, loss, history
