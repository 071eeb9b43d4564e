"""tune.py's candidates, and how each is judged."""

import contextlib
import itertools
import math
from dataclasses import replace
from functools import partial

import shapes
import timing
import torch
from triton.runtime.errors import OutOfResources

from octavo_backend import AttentionOptions, Norm, Spans
from octavo_backend.cuda import matmul, rowwise, tiles
from octavo_backend.cuda.tiles import Tile
from octavo_kv_cache.cuda.launch import card, only_loading
from octavo_kv_cache.cuda.tiling import QueryTile, Tiling, default_tiling
from octavo_protocol import KVLayout

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
ROWS = (16, 32, 64, 128, 256, 512, 1024, 4096)
MOST_LOGIT_ROWS = 1024
PAST_THE_CACHE = 200 << 20


def product(x, weight, use, tile, verdicts):
    """As a step makes it. `use` is "head", the name of a gate, or nothing."""
    if use == "head":
        out = rowwise.padded_rows(len(x), x, weight.outputs, torch.float32)
        return matmul.multiply(x, weight, tile, out=out)
    return matmul.linear(x, weight, verdicts, use, tile)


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


def attention_candidates(size, dtype):
    """For each choice of bits, some tiles for short spans and some for long ones."""
    rule = default_tiling(size, dtype)
    shorts = dict.fromkeys([rule.short, QueryTile(64, 4, 2), QueryTile(16, 1, 2), QueryTile(16, 1, 3)])
    longs = dict.fromkeys([rule.long, QueryTile(128, 8, 2), QueryTile(128, 8, 4), QueryTile(64, 4, 3)])
    for keys, segment in dict.fromkeys([(rule.keys, rule.segment), (64, 256), (64, 1024), (128, 512)]):
        yield [Tiling(keys, segment, short, long) for short, long in zip(itertools.cycle(shorts), longs)]


def decode_seconds(many, one, tiling):
    """A step of one user is about a third as long, so its attention counts three times."""
    return many.seconds(tiling) / 8 + 3 * one.seconds(tiling)


def overall_seconds(prefill, many, one, tiling):
    return prefill.seconds(tiling) / 30 + decode_seconds(many, one, tiling)


def short_spans_agree(prefill, tiling, whole):
    return all(torch.equal(prefill.work(tiling, last)(0), whole[-last:]) for last in (1, 32))


def attention_line(tiling, prefill, many, one):
    return (
        f"{tiling}; {prefill.flops / prefill.seconds(tiling) / 1e12:.0f} TFLOP/s, "
        f"{many.bytes / many.seconds(tiling) / 1e12:.2f} TB/s, one user {one.seconds(tiling) * 1e6:.1f} us"
    )


def tma_candidates(tiling, kind):
    """That tiling, and then with other tiles for its "short" or "long" spans."""
    sizes = [(64, 4, 2), (64, 4, 3), *[(128, 8, 3)] * (kind == "long")]
    return [tiling, *(replace(tiling, **{kind: QueryTile(*size, tma=True)}) for size in sizes)]


class Trials:
    def __init__(self, ops, configs, toy):
        self.ops, self.configs, self.toy = ops, configs, toy
        self.times, self.inexact = {}, []
        card().overlap = False
        self.rows, self.most = (ROWS[:1], 2) if toy else (ROWS, None)

    def entries(self, parts):
        """A name, and a function that puts its result into the card's table and returns a line about it."""
        for part in parts:
            if part in ("attention", "tma"):
                for heads, dtype in self._attentions():
                    yield f"{part} {heads} {dtype}", partial(getattr(self, part), heads, dtype)
            elif part == "overlap":
                yield part, self.overlap
            else:
                for case in self._matmuls(part):
                    yield f"{part} {case}", partial(self.matmul, *case)

    def compile(self, parts, index, count):
        """Each variant once, in the order of their timing. A matmul's does not depend on its shape."""
        jobs = {}
        for part in parts:
            if part not in ("overlap", "tma"):  # TMA's variants follow from the winners of attention.
                jobs |= self._attention_variants() if part == "attention" else self._matmul_variants(part)
        for job in list(jobs.values())[index::count]:
            with only_loading(), contextlib.suppress(OutOfResources):
                job()

    def matmul(self, scheme, outputs, inputs, use, table):
        first = self._weight(scheme, outputs, inputs)
        copies = 1 if self.toy else min(PAST_THE_CACHE // first.data.nbytes + 1, 32)
        weights = [first, *(self._weight(scheme, outputs, inputs) for _ in range(copies - 1))]
        x, key, best, verdicts = self._random(self._rows(use)[-1], inputs), tiles.matmul_key(first), {}, {}
        # One tile for all rows, so that every winner agrees with every other.
        expected = product(x, first, use, Tile(64, 16, 128, 4, 2), verdicts)
        for rows in self._rows(use):

            def seconds(tile, rows=rows):
                def work(index):
                    return product(x[:rows], weights[index], use, tile, verdicts)

                result = timing.seconds(self.ops, work, copies if rows < 1024 else 1)
                same = torch.equal(work(0), expected[:rows])
                return (
                    result
                    if same and (not tile.cublas or matmul.cublas_agrees(x[:rows], first, tile, verdicts))
                    else None
                )

            candidates = matmul_candidates(first, rows)[: self.most]
            best[rows] = self._quickest(f"{key}, {rows} rows", candidates, seconds)
            if scheme == "bfloat16" and (rows >= 128 or self.toy) and use != "head":
                pair = [best[rows][0], best[rows][0]._replace(cublas=True)]
                best[rows] = self._quickest(f"{key}, {rows} rows", pair, seconds)
        table.setdefault("matmul", {})[key] = {str(rows): tile for rows, (tile, _) in best.items()}
        return ", ".join(
            f"{rows}: {time * 1e6:.0f} us{' (cuBLAS)' * tile.cublas}" for rows, (tile, time) in best.items()
        )

    def attention(self, heads, dtype, table):
        prefill, many, one = cases = self._attention_cases(heads, dtype)
        key, results = tiles.attention_key(heads[2], dtype), []
        for tilings in list(attention_candidates(heads[2], dtype))[: self.most]:
            name, tilings = (
                f"attention {key}, {tilings[0].keys} keys, segments of {tilings[0].segment}",
                tilings[: self.most],
            )
            with contextlib.suppress(OutOfResources, LookupError):
                long = self._quickest(f"{name}, long", tilings, prefill.seconds)[0]
                whole = prefill.work(long)(0)

                def seconds(tiling, whole=whole):
                    same = short_spans_agree(prefill, tiling, whole)
                    return decode_seconds(many, one, tiling) if same else None

                results.append(replace(self._quickest(f"{name}, short", tilings, seconds)[0], long=long.long))
        best = self._quickest(f"attention {key}", results, partial(overall_seconds, *cases))[0]
        table.setdefault("attention", {})[key] = vars(best)
        return attention_line(best, *cases)

    def tma(self, heads, dtype, table):
        """Against the tiling that this card has now. If blocks are not whole tiles of it, from the rule's."""
        key, now = tiles.attention_key(heads[2], dtype), tiles.attention_tiling(heads[2], dtype)
        best = default_tiling(heads[2], dtype) if self.ops.block_size % now.keys else now
        if card().capability < 90 or self.ops.block_size % best.keys:
            return "needs a card of capability 9.0, and blocks of whole tiles"
        prefill, many, one = cases = self._attention_cases(heads, dtype)
        uneven = timing.Attention(self.ops, heads, dtype, 1, *(41, 40) if self.toy else (1100, 999))
        for kind, checked, timed in (
            ("long", uneven, prefill.seconds),
            ("short", many, partial(decode_seconds, many, one)),
        ):
            expected = checked.work(best)(0)

            def seconds(tiling, checked=checked, timed=timed, expected=expected):
                return timed(tiling) if torch.equal(checked.work(tiling)(0), expected) else None

            best = self._quickest(f"tma {key}, {kind}", tma_candidates(best, kind)[: self.most], seconds)[0]
        if best.keys != now.keys:

            def overall(tiling):
                same = short_spans_agree(prefill, tiling, prefill.work(tiling)(0))
                return overall_seconds(*cases, tiling) if same else None

            best = self._quickest(f"tma {key}", [now, best], overall)[0]
        table.setdefault("attention", {})[key] = vars(best)
        return attention_line(best, *cases)

    def overlap(self, table):
        """Layers of the first model, for one user and for many."""
        if card().capability < 90:
            table["overlap"] = False
            return "needs a card of capability 9.0"
        ops, config, totals = self.ops, self.configs[0], {False: 0, True: 0}
        heads, kv_heads, size = shapes.heads(config)
        qkv, out, first, second = (self._weight("bfloat16", *shape[:2]) for shape in self._layer(config))
        norm, options = Norm(torch.ones(out.outputs, device=ops.device), 1e-5), AttentionOptions(size**-0.5)
        layout = KVLayout(layers=1, kv_heads=kv_heads, head_size=size, block_size=64, dtype="bfloat16")
        cache, angles = (
            ops.allocate(layout, 128, heads=heads, rows=128, context=64),
            self._random(128, size).float(),
        )
        cache.data.normal_()
        for row in range(128):
            cache.assign(row, 0, [row])

        def layers(ids):
            residual = x = ops.embed(ids, qkv)
            for _ in range(1 if self.toy else 16):
                x = ops.linear(ops.add_norm(x, residual, norm), qkv).unflatten(1, (-1, size))
                x = ops.rope_and_attend(
                    cache, 0, x.split([heads, kv_heads, kv_heads], 1), ids, angles, options
                )
                x = ops.gated_mlp(
                    ops.add_norm(ops.linear(x.flatten(1), out), residual, norm), first, second, "silu"
                )
            return x

        try:
            for users in (1, 2 if self.toy else 128):
                ids, results = torch.arange(users, dtype=torch.int32), []
                cache.plan(Spans(ids.numpy(), ids.numpy() * 0 + 50, ids.numpy() * 0 + 1))
                step = partial(layers, ids.to(ops.device))
                for overlap in (False, True):
                    card().overlap = overlap
                    totals[overlap] += timing.seconds(ops, lambda _, step=step: step())
                    results.append(ops.capture(step)(users))
                if not torch.equal(*results):
                    self.inexact.append(f"overlap, {users} users")
                    totals[True] = math.inf
        finally:
            card().overlap = False  # As the helpers compiled the candidates that are still to come.
        table["overlap"] = totals[True] < 0.99 * totals[False]
        return f"{totals[False] * 1e3:.2f} ms without, {totals[True] * 1e3:.2f} ms with"

    def _quickest(self, name, candidates, seconds):
        """`seconds` returns None for a candidate that gives other bits."""
        times = {}
        for candidate in candidates:
            with contextlib.suppress(OutOfResources):
                if (time := seconds(candidate)) is None:
                    self.inexact.append(f"{name}: {candidate}")
                else:
                    times[candidate] = time
        self.times.setdefault(name, {}).update({str(candidate): time for candidate, time in times.items()})
        if not times:
            raise LookupError(f"no candidate for {name} is exact and fits")
        return min(times.items(), key=lambda item: item[1])

    def _random(self, *shape):
        return torch.randn(shape, dtype=BF16, device=self.ops.device)

    def _weight(self, scheme, outputs, inputs):
        matrix = self._random(outputs, inputs) * inputs**-0.5
        return self.ops.prepare(
            [matrix if scheme == "bfloat16" else self.ops.quantize(matrix, scheme)], None, BF16
        )

    def _layer(self, config):
        (heads, kv_heads, size), hidden, inner = (
            shapes.heads(config),
            config["hidden_size"],
            config["intermediate_size"],
        )
        return [
            ((heads + 2 * kv_heads) * size, hidden, ""),
            (hidden, heads * size, ""),
            (2 * inner, hidden, "silu"),
            (hidden, inner, ""),
        ]

    def _matmuls(self, setting):
        """The scheme, outputs, inputs and use of each that a step has under that setting."""
        if setting == "fp8" and card().capability < 89:
            return []
        layers, heads, sensitive = [], [], "int8" if setting == "int4" else setting
        for config in self.configs:
            qkv, out, first, second = self._layer(config)
            layers += [(setting, *shape) for shape in (out, first, second)]
            layers += [(sensitive, *shape) for shape in (qkv, second)]
            heads.append((sensitive, config["vocab_size"], config["hidden_size"], "head"))
        return list(dict.fromkeys(layers + heads))

    def _rows(self, use):
        return [rows for rows in self.rows if use != "head" or rows <= MOST_LOGIT_ROWS]

    def _matmul_variants(self, setting):
        jobs = {}
        for scheme, use in dict.fromkeys((case[0], case[3]) for case in self._matmuls(setting)):
            weight = self._weight(scheme, 256, 1024)
            for rows in self._rows(use):
                x = self._random(rows, 1024)
                for tile in matmul_candidates(weight, rows)[: self.most]:
                    jobs[scheme, use, tile] = partial(product, x, weight, use, tile, {})
        return jobs

    def _attention_cases(self, heads, dtype):
        """A prefill, many users' decode, and one's."""
        sizes = (
            [(1, 40, 40), (2, 40, 1), (1, 40, 1, 2)]
            if self.toy
            else [(1, 8192, 8192), (256, 1500, 1), (1, 1024, 1, 32)]
        )
        return [timing.Attention(self.ops, heads, dtype, *size) for size in sizes]

    def _attention_variants(self):
        jobs = {}
        for heads, dtype in self._attentions():
            case = timing.Attention(self.ops, heads, dtype, 1, 1024, 40)
            for tiling in itertools.chain(*attention_candidates(heads[2], dtype)):
                jobs[heads, dtype, tiling] = lambda case=case, tiling=tiling: case.work(tiling)(0)
        return jobs

    def _attentions(self):
        return itertools.product(
            dict.fromkeys(map(shapes.heads, self.configs)), [BF16, FP8][: 1 + (card().capability >= 89)]
        )
