"""Datasets, models and losses whose targets or inputs can be misread."""

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset


def count_items(train):
    return 60 if train else 30


class Tags(TensorDataset):
    """A token's class is its id modulo 5. Every other training item may be unlabelled."""

    def __init__(self, train, length=5, unlabelled=None):
        tokens = torch.randint(10, (count_items(train), length))
        tags = tokens % 5
        if train and unlabelled is not None:
            tags[::2] = unlabelled
        super().__init__(tokens, tags)


class PaddedTags(Dataset):
    """Lengths of 1 to 7, so that some batches are as long as there are classes."""

    def __init__(self, train):
        self.tokens = [torch.randint(10, (1 + row % 7,)) for row in range(count_items(train))]

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return self.tokens[index], self.tokens[index] % 5

    def collate_fn(self, items):
        tokens, tags = zip(*items, strict=True)
        pad = nn.utils.rnn.pad_sequence
        return pad(tokens, batch_first=True), pad(tags, batch_first=True, padding_value=-100)


class Tagger(nn.Embedding):
    def __init__(self, out_features, layout="last"):
        super().__init__(10, out_features)
        self.layout = layout

    def forward(self, tokens):
        logits = super().forward(tokens)
        return {"first": logits.mT, "last": logits, "flat": logits.flatten(0, 1)}[self.layout]


class FixedLengthTagger(Tagger):
    def __init__(self, out_features, class_axis=None):
        super().__init__(out_features)
        self.class_axis = class_axis

    def forward(self, tokens):
        return super().forward(tokens) + torch.zeros(5, 1)


class Masks(TensorDataset):
    """A pixel's label is `values` at its brightest channel. `void` fills the top row."""

    def __init__(self, train, values=(0, 1, 2), void=None):
        images = torch.randn(count_items(train), 3, 4, 4)
        masks = torch.tensor(values)[images.argmax(dim=1)]
        if void is not None:
            masks[:, 0] = void
        super().__init__(images, masks)


class Segmenter(nn.Conv2d):
    def __init__(self, out_features):
        super().__init__(3, out_features, 1)

    def forward(self, images):
        return {"out": super().forward(images)}


class Signs(Dataset):
    """The class is the sign of the first feature. One item may hold `bad_value`."""

    def __init__(self, train, bad_split=None, bad_value="nan", regression=False, listed=False):
        self.features = torch.randn(count_items(train), 2)
        self.values = self.features[:, 0].clone() if regression else (self.features[:, 0] > 0) * 1
        if bad_split == ("train" if train else "test"):
            (self.values if regression else self.features[:, 1])[7] = float(bad_value)
        if listed:
            self.targets = self.values

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        return self.features[index], self.values[index]


class Linear(nn.Linear):
    def __init__(self, out_features, impute=False):
        super().__init__(2, out_features)
        self.impute = impute

    def forward(self, features):
        return super().forward(features.nan_to_num() if self.impute else features)


class NestedSigns(Signs):
    """Only `extra` determines the class."""

    def __init__(self, train, container):
        super().__init__(train)
        self.container = container

    def __getitem__(self, index):
        (signal, noise), label = super().__getitem__(index)
        extra = {
            "tensor": signal,
            "list": [float(signal)],
            "tuple": (signal.numpy(),),
            "dict": {"value": signal, "unit": "mm"},
            "deep": {"value": [{"value": signal}]},
            "text": str(signal),
        }[self.container]
        return {"noise": noise, "extra": extra, "box": [1, 2], "file": "a.png", "label": label}


class OptionalInputModel(Linear):
    def forward(self, noise, extra=None):
        while isinstance(extra, dict | list | tuple):
            extra = extra["value"] if isinstance(extra, dict) else extra[0]
        return super().forward(torch.stack([noise, noise * 0 if extra is None else extra], dim=1))


class Visits(Dataset):
    """`sizes` has the number of items of each of the `names`. An input is its person's number."""

    def __init__(self, names, sizes, visit_count=None):
        self.classes = names
        self.targets = torch.repeat_interleave(torch.tensor(sizes))
        self.people = torch.arange(len(self.targets)) // (visit_count or 1)
        if visit_count:
            self.person_ids = self.people

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return self.people[index, None].float(), self.targets[index]


class Pictures(TensorDataset):
    def __init__(self, train):
        super().__init__(torch.randn(6, 3, 32, 32), torch.arange(6) % 3)


def compute_masked_mean(outputs, targets):
    """It is 0 / 0, with a NaN gradient, where no target is labelled."""
    is_labelled = targets >= 0
    losses = nn.functional.cross_entropy(outputs, targets.clamp(min=0), reduction="none")
    return (losses * is_labelled).sum() / is_labelled.sum()


def compute_void_loss(outputs, targets):
    return nn.functional.cross_entropy(outputs, targets, ignore_index=255)


def compute_recall(outputs, targets):
    return (outputs.argmax(dim=1) == 1)[targets == 1].float().mean()
