"""Twenty more regions, as model code writes them, at sizes from one decoded token to a training batch."""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks import workloads
from benchmarks.workloads import BF16, F32, Work, rand


def integers(high, *shape):
    return torch.randint(0, high, shape, device=workloads.DEVICE)


def rms(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def qk_norm_rope(b, s, h, d):
    def fn(q, weight, cos, sin):
        return rotate(rms(q.view(b, s, h, d), weight).transpose(1, 2), cos, sin)

    return Work(fn, (rand(b, s, h * d), rand(d), rand(s, d), rand(s, d)))


def interleaved_rope(b, s, h, d):
    def fn(x, cos, sin):
        even, odd = x.float().unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack((even * cos - odd * sin, even * sin + odd * cos), -1).flatten(-2).to(x.dtype)

    return Work(fn, (rand(b, s, h, d), rand(s, 1, d // 2, dtype=F32), rand(s, 1, d // 2, dtype=F32)))


def repeat_kv(b, h, s, d, times):
    return Work(lambda k: k[:, :, None].expand(b, h, times, s, d).reshape(b, h * times, s, d), (rand(b, h, s, d),))


def decode_norm(b, n):
    return Work(
        lambda x, residual, weight: (rms(total := x + residual, weight), total), (rand(b, n), rand(b, n), rand(n))
    )


def adaptive_layer_norm(b, s, n):
    def fn(x, shift, scale):
        return F.layer_norm(x, (n,)) * (1 + scale[:, None]) + shift[:, None]

    return Work(fn, (rand(b, s, n, grad=True), rand(b, n, grad=True), rand(b, n, grad=True)))


def dropout_add_norm(m, n):
    def fn(x, residual, weight, bias):
        return F.layer_norm(F.dropout(x, 0.1) + residual, (n,), weight, bias)

    return Work(fn, tuple(rand(*shape, grad=True) for shape in [(m, n), (m, n), (n,), (n,)]), random=True)


def tanh_gelu(m, n):
    def fn(x):
        return 0.5 * x * (1.0 + torch.tanh(0.7978845608028654 * (x + 0.044715 * torch.pow(x, 3.0))))

    return Work(fn, (rand(m, n),))


def geglu(m, n):
    return Work(lambda gate, up: F.gelu(gate, approximate="tanh") * up, (rand(m, n, grad=True), rand(m, n, grad=True)))


def causal_softmax(b, h, s):
    def fn(scores):
        places = torch.arange(s, device=scores.device)
        capped = 50 * torch.tanh(scores / 50)
        return capped.masked_fill(places[:, None] < places, -torch.inf).softmax(-1, dtype=F32).to(scores.dtype)

    return Work(fn, (rand(b, h, s, s),))


def window_attention(windows, h, s):
    def fn(scores, table, places):
        return (scores + table[places].permute(2, 0, 1)).softmax(-1)

    return Work(fn, (rand(windows, h, s, s), rand(169, h), integers(169, s, s)))


def window_partition(b, side, c):
    def fn(x):
        x = x.roll((-3, -3), (1, 2)).view(b, side // 7, 7, side // 7, 7, c)
        return x.transpose(2, 3).reshape(-1, 49, c)

    return Work(fn, (rand(b, side, side, c),))


def convnext_norm(b, c, side):
    def fn(x, weight, bias):
        centred = x - x.mean(1, keepdim=True)
        return weight * (centred / torch.sqrt(centred.pow(2).mean(1, keepdim=True) + 1e-6)) + bias

    return Work(fn, (rand(b, c, side, side), rand(c, 1, 1), rand(c, 1, 1)))


def frozen_batch_norm(*shape, nhwc=False):
    def fn(x, skip, mean, var, weight, bias):
        return (F.batch_norm(x, mean, var, weight, bias) + skip).relu()

    stats = [rand(shape[1], dtype=F32).abs() for _ in range(4)]
    return Work(fn, (rand(*shape, nhwc=nhwc), rand(*shape, nhwc=nhwc), *stats))


def squeeze(*shape):
    return Work(lambda x: ((y := F.silu(x)), y.mean((2, 3))), (rand(*shape, nhwc=True),))


def upsample_cat(b, c, side):
    def fn(x, skip):
        return torch.cat([F.interpolate(x, scale_factor=2.0), skip], 1)

    return Work(fn, (rand(b, c, side, side), rand(b, c, 2 * side, 2 * side)))


def distillation(m, n):
    def fn(student, teacher):
        return F.kl_div(student.float().log_softmax(-1), teacher.float().softmax(-1), reduction="none").sum(-1)

    return Work(fn, (rand(m, n), rand(m, n)))


def token_log_probs(m, n):
    def fn(logits, tokens):
        logits = logits.float()
        entropy = logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)
        return logits.log_softmax(-1).gather(-1, tokens), entropy

    return Work(fn, (rand(m, n), integers(n, m, 1)))


def mean_pool(b, s, n):
    def fn(x, mask):
        return F.normalize((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1), dim=1)

    return Work(fn, (rand(b, s, n), integers(2, b, s)))


def dequantize(m, n):
    def fn(packed, scale):
        nibbles = torch.stack((packed & 15, packed >> 4), -1).view(m, -1, 128)
        return ((nibbles.to(BF16) - 8) * scale).view(m, n)

    return Work(fn, (integers(256, m, n // 2).to(torch.uint8), rand(m, n // 128, 1)))


WORKLOADS = {
    "language/qk_norm_rope": partial(qk_norm_rope, 4, 4096, 40, 128),
    "language/interleaved_rope": partial(interleaved_rope, 4, 2048, 32, 128),
    "language/repeat_kv": partial(repeat_kv, 8, 8, 2000, 128, 4),
    "language/decode_norm": partial(decode_norm, 4, 5120),
    "language/dropout_add_norm_train": partial(dropout_add_norm, 24576, 1024),
    "language/tanh_gelu_by_hand": partial(tanh_gelu, 8192, 6400),
    "language/geglu_train": partial(geglu, 4096, 14336),
    "language/capped_causal_softmax": partial(causal_softmax, 4, 16, 1536),
    "language/distillation": partial(distillation, 2048, 32000),
    "language/token_log_probs": partial(token_log_probs, 1000, 151936),
    "language/mean_pool": partial(mean_pool, 256, 384, 384),
    "language/dequantize": partial(dequantize, 11008, 4096),
    "vision/adaptive_layer_norm_train": partial(adaptive_layer_norm, 32, 1024, 1152),
    "vision/window_attention": partial(window_attention, 4096, 3, 49),
    "vision/window_partition": partial(window_partition, 128, 56, 96),
    "vision/convnext_norm": partial(convnext_norm, 64, 96, 56),
    "vision/frozen_batch_norm_7x7": partial(frozen_batch_norm, 256, 2048, 7, 7),
    "vision/frozen_batch_norm_one_image": partial(frozen_batch_norm, 1, 256, 56, 56, nhwc=True),
    "vision/squeeze": partial(squeeze, 128, 240, 28, 28),
    "vision/upsample_cat": partial(upsample_cat, 16, 128, 96),
}
