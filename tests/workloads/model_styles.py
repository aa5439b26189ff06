"""Datasets, models and losses in common PyTorch styles, for use as `_target_`s."""

from collections import namedtuple

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

ITEM_COUNT = 12


def _create_item(style, index):
    generator = torch.Generator().manual_seed(index)
    x, image = torch.randn(6, generator=generator), torch.rand(3, 4, 4, generator=generator)
    tokens, label = torch.randint(9, (5,), generator=generator), index % 3
    return {
        "vector": (x, label),
        "tokens": (tokens, label),
        "image": (image, label),
        "multi_label": (x, (x[:4] > 0).long()),
        "binary_tags": (tokens, tokens % 2),
        "vocabulary": (tokens, tokens + 50_248),
        "next_token": (tokens[:-1], tokens[1:]),
        "features_dict": {"features": x, "label": label},
        "survival": (x, torch.tensor([1.0 + index, index % 4 > 0])),
        "channel_mask": (image, image.argmax(0, keepdim=True)),
        "mask": (image, image.argmax(0)),
        "binary_mask": (image, (image[0] > 0.5).long()),
        "float_mask": (image, (image[:1] > 0.5).float()),
        "upscaled": (image, image[:1].repeat_interleave(2, 1).repeat_interleave(2, 2)),
        "forecast": (image[0], image[1, :, :2]),
        "reconstruction": (x, x),
        "one_hot": (x, F.one_hot(torch.tensor(label), 3).float()),
        "siamese": (x, x.flip(0), float(index % 2)),
        "input_pair": ((x, x.flip(0)), float(index % 2)),
        "target_pair": (x, (label, float(x[0]))),
        "target_dict": (x, {"kind": label, "size": x[0]}),
        "translation": {"source": tokens, "prefix": tokens.flip(0)[:-1], "labels": tokens[1:]},
        "sequence": (image.view(8, 6)[: 2 + index % 5], label),
        "text": (tokens[: 1 + index % 5], label),
        "text_labels": (tokens[: 1 + index % 3], (x[:4] > 0).long()),
        "bytes": ((255 * image).byte(), label),
        "with_path": (x, label, f"{index}.png"),
        "with_index": (x, label, index),
        "landmarks": {"image": image.numpy(), "landmarks": x.view(3, 2).double().numpy()},
        "unlabelled": x,
        "detection": (image, {"boxes": image[0, : 1 + label], "labels": tokens[: 1 + label]}),
    }[style]


def _collate_packed(inputs, targets):
    return rnn.pack_sequence(inputs, enforce_sorted=False), torch.tensor(targets)


def _collate_lengths(inputs, targets):
    lengths = torch.tensor(list(map(len, inputs)))
    return rnn.pad_sequence(inputs, batch_first=True), lengths, torch.tensor(targets)


def _collate_offsets(inputs, targets):
    offsets = torch.tensor([0, *map(len, inputs[:-1])]).cumsum(0)
    return torch.cat(inputs), offsets, torch.stack(list(map(torch.as_tensor, targets)))


def _collate_graphs(inputs, targets):
    """Each input is a path graph, and the batch is their disjoint union."""
    graph_index = torch.repeat_interleave(torch.tensor(list(map(len, inputs))))
    sources = (graph_index[:-1] == graph_index[1:]).nonzero().flatten()
    edge_index = torch.stack([sources, sources + 1])
    return torch.cat(inputs), edge_index, graph_index, torch.tensor(targets)


COLLATORS = {
    "graphs": _collate_graphs,
    "packed": _collate_packed,
    "lengths": _collate_lengths,
    "offsets": _collate_offsets,
    "time_major": lambda inputs, targets: (torch.stack(inputs, 1), torch.stack(targets, 1)),
    "lists": lambda inputs, targets: (inputs, targets),
}


class Items(Dataset):
    """The training set and the test set are equal."""

    def __init__(self, train, style, collate=None, item_count=ITEM_COUNT, names=None):
        self.items = [_create_item(style, index) for index in range(item_count)]
        if collate:
            self.collate_fn = lambda items: COLLATORS[collate](*zip(*items, strict=True))
        if names:
            self.classes = names

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


def create_concatenated_subsets(train):
    inputs, labels = zip(*Items(train, "vector").items, strict=True)
    dataset = TensorDataset(torch.stack(inputs).double(), torch.tensor(labels, dtype=torch.uint8))
    return ConcatDataset([Subset(dataset, range(5)), Subset(dataset, range(5, ITEM_COUNT))])


class Stream(IterableDataset):
    def __iter__(self):
        return iter(Items(True, "vector").items)


class Linear(nn.Linear):
    def __init__(self, out_features, in_features=6):
        super().__init__(in_features, out_features)

    def forward(self, x):
        return super().forward(x.flatten(1))


class Tagger(nn.Sequential):
    def __init__(self, out_features):
        super().__init__(nn.Embedding(9, 2), nn.Linear(2, out_features))


class Segmenter(nn.Conv2d):
    def __init__(self, out_features):
        super().__init__(3, out_features, 1)


class SqueezedSegmenter(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 1, 1)

    def forward(self, images):
        return super().forward(images).squeeze(1)


class Forecaster(nn.Linear):
    def __init__(self, out_features):
        super().__init__(4, out_features)


class SuperResolution(nn.Sequential):
    def __init__(self, out_features):
        super().__init__(nn.Conv2d(3, 4 * out_features, 3, padding=1), nn.PixelShuffle(2))


def create_lazy_classifier(out_features):
    return nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.LazyLinear(out_features))


class WithExtraState(Linear):
    def get_extra_state(self):
        return {"version": 1}

    def set_extra_state(self, state):
        assert state == {"version": 1}


class WithSparseBuffer(Linear):
    def __init__(self, out_features):
        super().__init__(out_features)
        self.register_buffer("adjacency", torch.eye(6).roll(1, 0).to_sparse())

    def forward(self, x):
        return super().forward(torch.sparse.mm(self.adjacency, x.T).T)


class WithGrowingBuffer(Linear):
    def __init__(self, out_features, persistent=True):
        super().__init__(out_features)
        self.register_buffer("positions", torch.zeros(2), persistent)

    def forward(self, x):
        if len(x) > len(self.positions):
            self.positions = torch.zeros(len(x))
        return super().forward(x)


def create_growing_cache(out_features):
    return WithGrowingBuffer(out_features, persistent=False)


class WithComplexBuffer(Linear):
    def __init__(self, out_features):
        super().__init__(out_features)
        self.register_buffer("response", torch.arange(6) * (0.1 + 0.2j))

    def forward(self, x):
        return super().forward((torch.fft.fft(x) * self.response).real)


def create_parametrized(out_features):
    return nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Linear(6, 4)), nn.Linear(4, out_features)
    )


class GraphClassifier(nn.Module):
    def __init__(self, out_features):
        super().__init__()
        self.message, self.head = nn.Linear(6, 6), nn.Linear(6, out_features)

    def forward(self, nodes, edge_index, graph_index):
        nodes = nodes.index_add(0, edge_index[1], self.message(nodes[edge_index[0]]))
        sums = nodes.new_zeros(int(graph_index.max()) + 1, 6).index_add(0, graph_index, nodes)
        return self.head(sums)


def create_risk_score():
    return nn.Linear(6, 1)


def compute_cox_loss(risks, targets):
    times, events = targets.T
    risk_sets = torch.where(times >= times[:, None], risks.T, -torch.inf)
    return (events * (risk_sets.logsumexp(1) - risks[:, 0])).mean()


class DictionaryLinear(Linear):
    def forward(self, batch):
        return super().forward(batch["features"])


class WithComplexParameter(Linear):
    def __init__(self, out_features):
        super().__init__(out_features)
        self.response = nn.Parameter(torch.ones(2, dtype=torch.complex64))


def create_observed_model(out_features):
    observer = torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1)
    return nn.Sequential(observer, Linear(out_features))


class SmallBatchesOnly(Linear):
    def forward(self, x):
        if len(x) > 5:
            raise torch.OutOfMemoryError("out of memory")
        return super().forward(x)


class BatchStatisticsOnly(nn.Sequential):
    def __init__(self, out_features):
        super().__init__(nn.BatchNorm1d(6, track_running_stats=False), Linear(out_features))


def create_wrapped_model(out_features, wrapper, takes_dictionary=False):
    model = (DictionaryLinear if takes_dictionary else Linear)(out_features)
    return (
        nn.DataParallel(model) if wrapper == "parallel" else torch.compile(model, backend="eager")
    )


class Vae(nn.Module):
    """It decodes the mean, so that it can be compared with another training loop."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(6, 4), nn.Linear(2, 6)

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, dim=1)
        return self.decoder(mean), mean, log_variance


def compute_vae_loss(outputs, targets):
    reconstruction, mean, log_variance = outputs
    divergence = (mean.square() + log_variance.exp() - log_variance - 1).mean() / 2
    return F.mse_loss(reconstruction, targets) + divergence


class PenalizedAutoencoder(Vae):
    def forward(self, x):
        reconstruction, mean, _ = super().forward(x)
        return reconstruction, mean.square().mean()


def compute_penalized_loss(outputs, targets):
    return F.mse_loss(outputs[0], targets) + outputs[1]


class Siamese(nn.Linear):
    def __init__(self):
        super().__init__(6, 1)

    def forward(self, left, right):
        return (super().forward(left) * super().forward(right)).sigmoid()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.kind, self.size = nn.Linear(6, 3), nn.Linear(6, 1)

    def forward(self, x):
        return {"kind": self.kind(x), "size": self.size(x)[:, 0]}


def compute_two_head_loss(outputs, targets):
    kind, size = targets.values() if isinstance(targets, dict) else targets
    return F.cross_entropy(outputs["kind"], kind) + F.mse_loss(outputs["size"], size.float())


def count_kinds(outputs, targets):
    return len(outputs["kind"])


AuxiliaryOutputs = namedtuple("AuxiliaryOutputs", "logits aux_logits")


class WithAuxiliaryHead(nn.Module):
    """Like Inception, it returns a named tuple only in training."""

    def __init__(self, out_features):
        super().__init__()
        self.main, self.auxiliary = Linear(out_features), Linear(out_features)

    def forward(self, x):
        return AuxiliaryOutputs(self.main(x), self.auxiliary(x)) if self.training else self.main(x)


def compute_auxiliary_loss(outputs, targets):
    if isinstance(outputs, torch.Tensor):
        return F.cross_entropy(outputs, targets)
    main, auxiliary = (F.cross_entropy(logits, targets) for logits in outputs)
    return main + 0.4 * auxiliary


class AuxiliarySegmenter(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.out, self.aux = Segmenter(num_classes), Segmenter(num_classes)

    def forward(self, images):
        return {"out": self.out(images), "aux": self.aux(images)}


def compute_segmentation_loss(outputs, targets):
    return F.cross_entropy(outputs["out"], targets) + F.cross_entropy(outputs["aux"], targets) / 2


class Recurrent(nn.Module):
    """It returns log-probabilities and its hidden state, which has the batch on axis 1."""

    def __init__(self, out_features):
        super().__init__()
        self.gru, self.head = nn.GRU(6, 3, batch_first=True), nn.Linear(3, out_features)

    def forward(self, sequences, lengths=None):
        if lengths is not None:
            sequences = rnn.pack_padded_sequence(sequences, lengths, True, enforce_sorted=False)
        _, hidden = self.gru(sequences)
        return self.head(hidden[0]).log_softmax(1), hidden


class BagOfWords(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.embedding, self.head = nn.EmbeddingBag(9, 4, sparse=True), nn.Linear(4, num_classes)

    def forward(self, text, offsets):
        return self.head(self.embedding(text, offsets))


class TimeMajorTransformer(nn.Module):
    def __init__(self, out_features):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 4), nn.Linear(4, out_features)
        self.layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(len(tokens))
        return self.head(self.layer(self.embedding(tokens), mask))


class Translator(nn.Module):
    def __init__(self, out_features):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 3), nn.Linear(3, out_features)
        self.encoder, self.decoder = (nn.GRU(3, 3, batch_first=True) for _ in range(2))

    def forward(self, source, prefix):
        _, hidden = self.encoder(self.embedding(source))
        return self.head(self.decoder(self.embedding(prefix), hidden)[0])


class SpatialTransformer(nn.Module):
    def __init__(self, out_features):
        super().__init__()
        self.convolution, self.localizer = nn.Conv2d(3, 2, 1), nn.Linear(32, 6)
        self.head = nn.Linear(48, out_features)

    def forward(self, images):
        theta = self.localizer(self.convolution(images).view(-1, 32)).view(-1, 2, 3)
        grid = F.affine_grid(theta, images.size(), align_corners=False)
        return self.head(F.grid_sample(images, grid, align_corners=False).view(-1, 48))


def count_present_classes(outputs, targets):
    """Like a multi-class AUC, it fails unless every class occurs."""
    assert len(targets.unique()) == outputs.shape[1]
    return outputs.shape[1]
