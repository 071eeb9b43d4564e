"""The tiles that tune.py tries."""

import itertools
from dataclasses import replace

from octavo_backend.cuda import tiles
from octavo_backend.cuda.tiles import Tile
from octavo_kv_cache.cuda.tiling import QueryTile, Tiling, default_tiling

SEGMENTS = (512, 256, 1024)


def matmul_candidates(weight, rows):
    """The rule's own comes first."""
    found = [tiles.ruled_tile(weight, rows)._replace(cublas=False)]
    if rows <= 64:
        sizes = [(16, 512, 2), (32, 256, 2), (32, 256, 4), (64, 128, 4), (64, 256, 4), (128, 128, 4)]
        tried = [
            Tile(outputs, rows, depth, warps, stages) for outputs, depth, warps in sizes for stages in (4, 8)
        ]
    else:
        sizes = [
            (64, 64, 128, 4),
            (64, 128, 128, 4),
            (128, 64, 64, 4),
            (128, 128, 64, 4),
            (128, 128, 64, 8),
            (128, 256, 64, 8),
            (256, 128, 64, 8),
        ]
        tried = [Tile(*size, stages) for size in sizes for stages in (3, 6) if size[1] <= rows]
    for tile in tried:
        depth = 128 if weight.group else tile.depth * (2 if weight.bits else 1)
        found.append(tiles.fitted(weight, tile._replace(depth=depth)))
    return list(dict.fromkeys(found))


def other_sizes(now, weight, rows):
    return [tile._replace(ahead=now.ahead, handover=now.handover) for tile in matmul_candidates(weight, rows)]


def other_prefetches(now, *_):
    return [now._replace(ahead=size) for size in (1024, 0, 512, 2048, 4096, 8192)]


def other_handovers(now, *_):
    return [now._replace(handover=moment) for moment in range(3)]


def attention_candidates(size, dtype):
    """For each choice of bits, some tiles for short spans and some for long ones."""
    rule = default_tiling(size, dtype)
    sizes = [(64, 4, 2), (16, 1, 2), (16, 1, 3), (16, 2, 2), (16, 2, 3), (16, 4, 2), (16, 4, 3)]
    shorts = dict.fromkeys([rule.short, *(QueryTile(*size) for size in sizes)])
    longs = dict.fromkeys([rule.long, QueryTile(128, 8, 2), QueryTile(128, 8, 4), QueryTile(64, 4, 3)])
    # No more than 64 keys: a tile would span blocks, which rules out TMA and prefill.cu.
    for keys, segment in dict.fromkeys([(rule.keys, rule.segment), *((64, each) for each in SEGMENTS)]):
        yield [Tiling(keys, segment, short, long) for short, long in zip(shorts, itertools.cycle(longs))]


def other_segments(now):
    return list(dict.fromkeys([now, *(replace(now, segment=segment) for segment in SEGMENTS)]))


def tma_candidates(tiling, kind):
    """That tiling, and then with other tiles for its "short" or "long" spans."""
    sizes = [(64, 4, 2), (64, 4, 3), *[(128, 8, 3)] * (kind == "long")]
    return [tiling, *(replace(tiling, **{kind: QueryTile(*size, tma=True)}) for size in sizes)]
