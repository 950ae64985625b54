"""Writes the helper function of a regrouped load: whole vectors in, taken apart and put together in registers."""

from collections.abc import Sequence

from torchfuser.ir.nest import Regrouping


def helper_name(regrouping: Regrouping, masked: bool) -> str:
    name = f"load{regrouping.vector}"
    if regrouping.step > 1 or regrouping.pick:
        name += f"_pick{regrouping.pick}of{regrouping.step}".replace("-", "minus")
    if regrouping.repeat > 1:
        name += f"_repeat{regrouping.repeat}"
    if regrouping.clamped:
        name += "_clamped"
    return f"{name}_masked" if masked else name


def helper_text(regrouping: Regrouping, masked: bool) -> str:
    """`offsets` and `mask` have the tile's shape, and are the same throughout each of its `groups` of lanes."""
    vector, lanes = regrouping.vector, regrouping.lanes
    first = min(regrouping.pick // vector * vector, 0)  # places are counted from here, so that they can be in names
    wanted = [lane // regrouping.repeat * regrouping.step + regrouping.pick - first for lane in range(lanes)]
    parameters = "pointer, offsets, mask" if masked else "pointer, offsets"
    if regrouping.clamped:
        parameters += ", last"
    lines = [f"def {helper_name(regrouping, masked)}({parameters}, groups: tl.constexpr):"]

    def split(name: str, stem: str, places: Sequence[int], keep: Sequence[int]) -> None:
        """Split a [groups, len(places)] tensor until each kept place is a variable."""
        if len(places) == 1 or set(keep).isdisjoint(places):
            return
        halves = places[::2], places[1::2]
        names = [f"{stem}{half[0]}_{len(half)}" if len(half) > 1 else f"{stem}{half[0]}" for half in halves]
        shape = f"(groups, {len(places) // 2}, 2)" if len(places) > 2 else "(groups, 2)"
        lines.append(f"{', '.join(names)} = tl.split(tl.reshape({name}, {shape}))")
        for part, half in zip(names, halves):
            split(part, stem, half, keep)

    def joined(places: Sequence[int]) -> str:
        return f"x{places[0]}" if len(places) == 1 else f"tl.join({joined(places[::2])}, {joined(places[1::2])})"

    split("offsets", "offset", range(lanes), [0])
    if masked:
        split("tl.broadcast_to(mask, offsets.shape)", "mask", range(lanes), [0])
    vectors_at = lambda offset: (
        f"pointer + ({offset} // {vector} * {vector})[:, None] + tl.arange(0, {vector})[None, :]"
    )
    if not regrouping.clamped:
        lines.append(f"vectors = {vectors_at('offset0')}")
    for start in sorted({place // vector * vector for place in wanted}):
        address = f"vectors + {first + start}"
        if regrouping.clamped:
            address = vectors_at(f"tl.minimum(tl.maximum(offset0 + {first + start}, 0), last)")
        loaded = f"tl.load({address}, mask0[:, None])" if masked else f"tl.load({address})"
        split(loaded, "x", range(start, start + vector), wanted)
    return "\n    ".join([*lines, f"return tl.reshape({joined(wanted)}, offsets.shape)"]) + "\n"
