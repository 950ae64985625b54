"""Other things that programs do between their matrix products: pooling, resampling, scans, quantization, losses."""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.more_workloads import integers
from benchmarks.workloads import F32, Work, rand


def of(fn, *shapes, random=False, **kind):
    """A function of random tensors, made when it is measured."""
    return lambda: Work(fn, tuple(rand(*shape, **kind) for shape in shapes), random=random)


def adam(p, g, m, v):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return p - 1e-3 * (m / 0.5) / ((v.abs() / 0.3).sqrt() + 1e-8), m, v


def layer_norm_by_hand(x, w, b):
    return (x - x.mean(-1, keepdim=True)) / torch.sqrt(x.var(-1, keepdim=True, unbiased=False) + 1e-5) * w + b


def quantize_blocks(x):
    blocks = x.unflatten(-1, (-1, 128)).float()
    scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    return (blocks / scale).to(torch.float8_e4m3fn).view(x.shape), scale


def quantize_tensor(x):
    scale = x.abs().max().float() / 127
    return (x / scale).round().clamp(-127, 127).to(torch.int8), scale


def split_heads(x, bias):
    return [part.contiguous() for part in (x + bias).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)]


def pixel_loss(b, classes, side):
    return Work(F.cross_entropy, (rand(b, classes, side, side, dtype=F32, grad=True), integers(classes, b, side, side)))


def binary_loss(*shape):
    return Work(F.binary_cross_entropy_with_logits, (rand(*shape, dtype=F32, grad=True), rand(*shape, dtype=F32)))


WORKLOADS = {
    "image/max_pool_nhwc": of(lambda x: F.max_pool2d(x.relu(), 3, 2, 1), (128, 64, 112, 112), nhwc=True),
    "image/max_pool_train": of(lambda x: F.max_pool2d(x, 2), (64, 64, 112, 112), grad=True),
    "image/avg_pool": of(lambda x: F.avg_pool2d(x, 3, 1, 1), (64, 192, 35, 35)),
    "image/global_pool": of(lambda x: x.relu().mean((2, 3)), (256, 2048, 7, 7)),
    "image/global_pool_nhwc": of(lambda x: x.relu().mean((2, 3)), (256, 2048, 7, 7), nhwc=True),
    "image/bilinear": of(lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), (16, 128, 64, 64)),
    "image/pixel_shuffle": of(lambda x: F.pixel_shuffle(x, 2).relu(), (16, 256, 128, 128)),
    "image/reflect_pad": of(lambda x: F.pad(x, (1, 1, 1, 1), mode="reflect"), (32, 64, 128, 128)),
    "image/to_nhwc": of(lambda x: (x * 2).contiguous(memory_format=torch.channels_last), (64, 96, 57, 57)),
    "image/instance_norm_train": of(lambda x: F.instance_norm(x).relu(), (16, 64, 128, 128), grad=True),
    "image/excite_train": of(lambda x, s: x * s.sigmoid(), (128, 256, 28, 28), (128, 256, 1, 1), grad=True),
    "image/argmax_channels": of(lambda x: x.argmax(1), (16, 19, 512, 512)),
    "image/pixel_loss_train": partial(pixel_loss, 16, 21, 256),
    "rows/layer_norm_by_hand_train": of(layer_norm_by_hand, (16384, 2048), (2048,), (2048,), grad=True),
    "rows/normalize_train": of(lambda x: F.normalize(x, dim=-1), (65536, 512), grad=True),
    "rows/cosine": of(F.cosine_similarity, (32768, 1024), (32768, 1024)),
    "rows/max_with_place": of(lambda x: x.max(-1), (65536, 1000)),
    "rows/router": of(lambda x: x.float().softmax(-1), (1 << 21, 8)),
    "rows/dropped_softmax_train": of(lambda x: F.dropout(x.softmax(-1), 0.1), (192, 512, 512), grad=True, random=True),
    "rows/quantize_blocks": of(quantize_blocks, (8192, 7168)),
    "scan/rows": of(lambda x: x.cumsum(-1), (8192, 4096), dtype=F32),
    "scan/long_rows": of(lambda x: x.cumsum(-1), (64, 128256), dtype=F32),
    "scan/columns": of(lambda x: x.cumsum(1), (16, 2048, 1024), dtype=F32),
    "other/adam": of(adam, *[(1 << 24,)] * 4, dtype=F32),
    "other/split_heads": of(split_heads, (32, 512, 2304), (2304,)),
    "other/quantize_tensor": of(quantize_tensor, (8192, 4096)),
    "other/standardize_columns": of(lambda x: (x - x.mean(0)) / x.std(0), (65536, 256), dtype=F32),
    "other/distances": of(lambda a, b: (a[:, None] - b).square().sum(-1), (8192, 3), (8192, 3), dtype=F32),
    "other/binary_loss_train": partial(binary_loss, 8192, 2048),
}
