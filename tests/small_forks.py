"""Small Graphormers in the many ways that people write them, and their comparison."""

import copy
import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

import graphormer_fast as gf
from helpers import assert_close

WIDTH, HEADS, DIM = 16, 4, 4


def make_batch(*sizes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    is_node = torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]
    is_pair = is_node[:, :, None] & is_node[:, None]
    return {
        "atoms": torch.randint(1, 9, is_node.shape, generator=generator) * is_node,
        "hops": torch.randint(1, 6, is_pair.shape, generator=generator) * is_pair,
        "pos": torch.randn(*is_node.shape, 3, generator=generator) * is_node[..., None],
    }


EXAMPLE = make_batch(9, 3, 6, 8, 5)
# Other sizes: one graph, no padding, single nodes, and sizes that equal each other or the heads.
LATER = [(12, 2, 7), (5,), (3, 3), (1, 1), (4, 2, 3, 1), (16, 5)]


def heads_of(x):
    return x.unflatten(-1, (HEADS, DIM)).transpose(1, 2)


class Separate(nn.Module):
    """Batch first, with a key mask. `arguments` is how a model calls a layer around it."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.drop = nn.Dropout(0.0)

    @staticmethod
    def arguments(bias, pad):
        return {"bias": bias, "pad": pad}

    def weights(self, scores):
        return scores.softmax(-1)

    def attend(self, x, bias, pad):
        q, k, v = (heads_of(linear(x)) for linear in (self.q, self.k, self.v))
        scores = q @ k.mT / math.sqrt(DIM) + bias
        weights = self.weights(scores.masked_fill(pad[:, None, None], -math.inf))
        return self.out((self.drop(weights) @ v).transpose(1, 2).flatten(2)), weights

    def forward(self, x, bias, pad):
        return self.attend(x, bias, pad)[0]


class Shifted(Separate):
    def weights(self, scores):
        return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1)


class ShiftedInPlace(Separate):
    def weights(self, scores):
        return scores.sub_(scores.max(-1).values.unsqueeze(-1)).softmax(-1)


class SpelledOut(Separate):
    def weights(self, scores):
        powers = (scores - scores.max(-1, keepdim=True)[0]).exp()
        return powers / powers.sum(-1, keepdim=True)


class Scaled(Separate):
    """A factor per pair before the softmax, and another after it."""

    def forward(self, x, bias, pad):
        q, k, v = (heads_of(linear(x)) for linear in (self.q, self.k, self.v))
        scores = (q @ k.mT * bias.sigmoid() + bias).masked_fill(pad[:, None, None], -math.inf)
        weights = self.drop(scores.softmax(-1) * bias.cos())
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Joint(nn.Module):
    """One projection whose columns alternate by head, einsum, and -inf in the bias."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)

    @staticmethod
    def arguments(bias, pad):
        return {"bias": bias.masked_fill(pad[:, None, None], -math.inf)}

    def forward(self, x, bias):
        q, k, v = self.qkv(x).unflatten(-1, (HEADS, 3, DIM)).unbind(3)
        weights = (torch.einsum("bihd,bjhd->bhij", q, k) * 0.3 + bias).softmax(-1)
        return self.out(torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2))


class TokensFirst(Joint):
    """Heads folded into the batch, so that the bias has three axes like the states."""

    tokens_first = True

    @staticmethod
    def arguments(bias, pad):
        return {"bias": bias.masked_fill(pad[:, None, None], -1e4).flatten(0, 1)}

    def forward(self, x, bias):
        q, k, v = (y.reshape(len(x), -1, DIM).transpose(0, 1) for y in self.qkv(x).chunk(3, -1))
        weights = F.softmax(torch.baddbmm(bias, q, k.mT, alpha=0.5).float(), -1).type_as(x)
        return self.out(torch.bmm(weights, v).transpose(0, 1).reshape(x.shape))


class PairMask(Separate):
    """A float mask per pair that hides padded queries too, and a bias with the heads last."""

    @staticmethod
    def arguments(bias, pad):
        return {"bias": bias.permute(0, 2, 3, 1), "mask": (~pad[:, None] & ~pad[..., None]).float()}

    def forward(self, x, bias, mask):
        q, k, v = (linear(x).unflatten(-1, (HEADS, DIM)) for linear in (self.q, self.k, self.v))
        scores = (torch.einsum("bihd,bjhd->bijh", q, k) + bias) / 2
        weights = scores.masked_fill(mask[..., None] == 0, -1e9).softmax(2)
        return self.out(torch.einsum("bijh,bjhd->bihd", weights, v).flatten(2))


class Zeroed(PairMask):
    """Masks its weights again after the softmax."""

    def forward(self, x, bias, mask):
        q, k, v = (heads_of(linear(x)) for linear in (self.q, self.k, self.v))
        scores = (q @ k.mT + bias.movedim(3, 1)).masked_fill(mask[:, None] == 0, -1e9)
        weights = scores.softmax(-1).masked_fill(mask[:, None] == 0, 0).nan_to_num()
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Sdpa(Separate):
    """The lowest float hides padded keys and padded queries."""

    def forward(self, x, bias, pad):
        q, k, v = (heads_of(linear(x)) for linear in (self.q, self.k, self.v))
        mask = bias + (pad[:, None] | pad[..., None])[:, None] * torch.finfo(x.dtype).min
        out = F.scaled_dot_product_attention(q, k, v, mask, self.drop.p * self.training)
        return self.out(out.transpose(1, 2).flatten(2))


class Torchs(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=batch_first)

    @staticmethod
    def arguments(bias, pad):
        return {"bias": bias.flatten(0, 1), "pad": torch.where(pad, -math.inf, 0.0)}

    def forward(self, x, bias, pad):
        return self.attention(x, x, x, key_padding_mask=pad, attn_mask=bias)[0]


class TorchsTokensFirst(Torchs):
    tokens_first = True

    def __init__(self):
        super().__init__(batch_first=False)


class Cosine(Separate):
    """Normalised queries and keys, a learned temperature per head, and a gate."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.rand(HEADS, 1, 1) + 1)
        self.gate = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, bias, pad):
        q, k, v = (heads_of(linear(x)) for linear in (self.q, self.k, self.v))
        scores = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT * self.temperature
        weights = torch.where(pad[:, None, None], -math.inf, scores + bias).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2) * self.gate(x).sigmoid())


class Layer(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)
        self.activation, self.drop = nn.GELU(), nn.Dropout(0.0)

    def feed(self, x):
        return self.drop(self.down(self.activation(self.up(x))))

    def forward(self, x, **given):
        x = self.first(x + self.drop(self.attention(x, **given)))
        return self.second(x + self.feed(x))


class PreNorm(Layer):
    def forward(self, x, **given):
        x = x + self.drop(self.attention(self.first(x), **given))
        return x + self.feed(self.second(x))


class Modern(Layer):
    """RMSNorm by hand, SwiGLU and a learned scale of the branch."""

    def __init__(self, attention):
        super().__init__(attention)
        self.gate, self.scale = nn.Linear(WIDTH, 32), nn.Parameter(torch.rand(WIDTH))

    def forward(self, x, **given):
        x = x + self.scale * self.attention(x * x.pow(2).mean(-1, True).add(1e-6).rsqrt(), **given)
        y = self.second(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class DropPath(nn.Module):
    def forward(self, x):
        if not self.training:
            return x
        return x / 0.6 * (0.6 + torch.rand(x.shape[0], 1, 1, device=x.device)).floor_()


class WithDropPath(PreNorm):
    def __init__(self, attention):
        super().__init__(attention)
        self.drop = DropPath()


class BatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class WithBatchNorm(Layer):
    def __init__(self, attention):
        super().__init__(attention)
        self.first, self.second = BatchNorm(WIDTH), BatchNorm(WIDTH)


class WithMean(Layer):
    """Adds a mean over all tokens, padding included."""

    def forward(self, x, **given):
        return super().forward(x, **given) + x.mean(1, keepdim=True)


class Hops(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, HEADS)

    def forward(self, batch):
        return self.table(batch["hops"]).permute(0, 3, 1, 2)


class Gaussians(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.linspace(0, 4, 80))

    def forward(self, distance):
        return (-((distance[..., None] - self.centres) ** 2)).exp()


class Distances(nn.Module):
    def __init__(self):
        super().__init__()
        self.basis = Gaussians()
        self.mix = nn.Sequential(nn.Linear(80, 8), nn.GELU(), nn.Linear(8, HEADS))

    def forward(self, batch):
        squares = (batch["pos"][:, None] - batch["pos"][:, :, None]).square().sum(-1)
        return self.mix(self.basis((squares + 0.01).sqrt())).permute(0, 3, 1, 2)


def masked_mean(x, pad):
    return (x * ~pad[..., None]).sum(1) / (~pad).sum(1, keepdim=True)


def plain_mean(x, pad):
    return x.mean(1)


def per_node(x, pad):
    return x


class Fork(nn.Module):
    def __init__(self, attention=Separate, layer=Layer, bias=Hops, pool=masked_mean, biases=1):
        super().__init__()
        self.atoms = nn.Embedding(9, WIDTH, padding_idx=0)
        self.biases = nn.ModuleList(bias() for _ in range(biases))
        self.layers = nn.ModuleList(layer(attention()) for _ in range(2))
        self.head, self.pool, self.arguments = nn.Linear(WIDTH, 3), pool, attention.arguments
        self.tokens_first = hasattr(attention, "tokens_first")

    def run_layer(self, layer, x, given):
        return layer(x=x, **given)

    def forward(self, batch):
        x, pad = self.atoms(batch["atoms"]), batch["atoms"] == 0
        given = [self.arguments(bias(batch), pad) for bias in self.biases]
        x = x.transpose(0, 1) if self.tokens_first else x
        for depth, layer in enumerate(self.layers):
            x = self.run_layer(layer, x, given[depth % len(given)])
        return self.head(self.pool(x.transpose(0, 1) if self.tokens_first else x, pad))


class Inline(nn.Module):
    """A VNode, a bias in the model's own forward, and a batch with attributes that it changes."""

    def __init__(self):
        super().__init__()
        self.atoms, self.hops = nn.Embedding(9, WIDTH), nn.Embedding(8, HEADS)
        self.vnode = nn.Parameter(torch.randn(HEADS, 1))
        self.layers = nn.ModuleList(PreNorm(Separate()) for _ in range(2))

    def forward(self, batch):
        batch.atoms = F.pad(batch.atoms, (1, 0), value=1)
        bias = F.pad(self.hops(batch.hops).permute(0, 3, 1, 2), (1, 0, 1, 0))
        bias[:, :, 0] += self.vnode
        x, pad = self.atoms(batch.atoms), batch.atoms == 0
        for layer in self.layers:
            x = layer(x, bias=bias, pad=pad)
        return x[:, 0]


class Tidy(Inline):
    def forward(self, atoms, hops):
        return super().forward(SimpleNamespace(atoms=atoms, hops=hops))


def accelerated(original, call=lambda model, batch: model(batch), example=EXAMPLE):
    fast = copy.deepcopy(original)
    return gf.accelerate(fast, lambda: call(fast, example))


def tier(model):
    return int(gf.explain(model).split("tier ")[1][0])


def assert_same(fast, original, batch, call=lambda model, batch: model(batch)):
    """Outputs, all gradients and all buffers."""
    results = []
    for model in (fast, original):
        model.zero_grad()
        torch.manual_seed(1)
        out = call(model, batch)
        out.backward(torch.arange(out.numel()).sin().view_as(out) + 0.5)
        gradients = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
        results.append([out, torch.cat(gradients), *(x.float() for x in model.buffers())])
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected)


def assert_same_later(fast, original, call=lambda model, batch: model(batch)):
    for seed, sizes in enumerate(LATER):
        training = seed % 2 == 0
        assert_same(fast.train(training), original.train(training), make_batch(*sizes), call)
