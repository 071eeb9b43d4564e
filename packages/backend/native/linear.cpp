// Packed weights: packing, looking up rows, and the matmul.
#include "linear.h"

#include "activation.h"
#include "product.h"
#include "program.h"

namespace {

// A group of panels is used this many inputs at a time, so that it and the next one fit the L2 cache.
constexpr int SLICE_INPUTS = 1280;
constexpr int FETCHING_TILES = 8, NEAR_STEPS = 16;

template <class F> int64_t panel_bytes(const Packed& weight) {
    return int64_t(ceil_div(weight.inputs, F::DEPTH)) * STEP_BYTES<F>;
}

template <class F> char* panel_of(const Packed& weight, int output) {
    return weight.data + output / PANEL * panel_bytes<F>(weight);
}

// Each thread owns a run of panels, and an item is a group of panels in one run.
// GATED: a group is panels of the first half and their partners in the second, and `out` takes words.
template <class F, bool GATED> struct Matmul {
    static constexpr int HALVES = GATED ? 2 : 1, WIDTH = GROUP_PANELS / HALVES;
    Packed weight;
    View words, out;
    int threads;
    Activation activation = SILU;
    int panels = ceil_div(weight.outputs, PANEL) / HALVES, groups_per_run = ceil_div(ceil_div(panels, threads), WIDTH);
    int steps = ceil_div(weight.inputs, F::DEPTH), slice = ceil_div(steps, ceil_div(weight.inputs, SLICE_INPUTS));

    int run_start(int run) const { return int(int64_t(panels) * run / threads); }
    const char* panel(int index) const { return panel_of<F>(weight, index * PANEL); }

    void add_to(Program& program) const {
        std::vector<const char*> starts;
        for (int run = 0; run < threads; run++) starts.push_back(panel(run_start(run)));
        program.fetch_while_waiting(starts);
        program.phases.push_back({[items = threads * groups_per_run](int) { return items; },
                                  [*this](int item, int rows) { work(item, rows); }});
    }

    void work(int item, int rows) const {
        int run = item / groups_per_run, first = run_start(run) + item % groups_per_run * WIDTH;
        int width = std::min(WIDTH, run_start(run + 1) - first);
        if (width <= 0) return;
        View sums{out.data + first * PANEL, out.row_stride};
        if constexpr (GATED) {
            thread_local std::vector<Vec> scratch;
            scratch.resize(std::max<size_t>(scratch.size(), rows * GROUP_PANELS * PANEL_VECTORS));
            sums = {reinterpret_cast<float*>(scratch.data()), GROUP_PANELS * PANEL};
        }
        const char* group[GROUP_PANELS];
        alignas(64) float bias[GROUP_PANELS * PANEL];
        for (int p = 0; p < width * HALVES; p++) {
            int index = first + p / HALVES + p % HALVES * panels;
            group[p] = panel(index);
            if (weight.bias) std::copy_n(weight.bias + index * PANEL, PANEL, bias + p * PANEL);
        }
        int tiles = ceil_div(rows, TILE_ROWS), pace = ceil_div(STEP_BYTES<F>, std::min(tiles, FETCHING_TILES));
        for (int step = 0, end; step < steps; step = end) {
            // Several row tiles share the fetching of the next slice, so that memory works while they do. A
            // single one is bound by memory, which is fastest when asked for what comes just after what is read.
            end = std::min(step + slice, steps);
            int64_t ahead = end < steps ? end * STEP_BYTES<F> : panel(first + width) - group[0];
            if (tiles == 1 && !step && steps > NEAR_STEPS) end = steps - NEAR_STEPS, ahead = NEAR_STEPS * STEP_BYTES<F>;
            for (int t = 0; t < tiles; t++, ahead += pace * (end - step)) {
                int row = rows * t / tiles, end_row = rows * (t + 1) / tiles;
                each_tile<F>(end_row - row, width * HALVES, [&](auto& tile, int p) {
                    float* target = sums.at(row) + p * PANEL;
                    if (step) tile.read(target, sums.row_stride);
                    else if (weight.bias) tile.read(bias + p * PANEL, 0);
                    else tile.clear();
                    tile.add(words.at(row), words.row_stride, group + p, step, end, ahead,
                             t < FETCHING_TILES ? pace : 0);
                    tile.write(target, sums.row_stride);
                });
                for (; GATED && end == steps && row < end_row; row++) gate(sums.at(row), first, width, out.at(row));
            }
        }
    }

    INLINE void gate(const float* sums, int first, int width, float* target) const {
        for (int p = 0; p < width; p++, sums += 2 * PANEL)
            for (int i = 0; i < PANEL; i += LANES)
                F::store_words(target, (first + p) * PANEL + i,
                               activate(load(sums + i), activation) * load(sums + PANEL + i));
    }
};

template <class F> void stage(Program& program, View x, View words) {
    program.add_rows(x.width, [=](int row) { to_words<F>(x.at(row), x.width, 1, words.at(row)); });
}

}  // namespace

void octavo_linear(Program* program, const View* x, const Packed* weight, const View* staging, const View* out) {
    with_format(weight->dtype, [&](auto format) {
        using F = decltype(format);
        stage<F>(*program, *x, *staging);
        Matmul<F, false>{*weight, *staging, *out, program->threads}.add_to(*program);
    });
}

void octavo_gated_mlp(Program* program, const View* x, const Packed* first, const Packed* second, Activation kind,
                      const View* staging, const View* inner, const View* out) {
    with_format(first->dtype, [&](auto format) {
        using F = decltype(format);
        stage<F>(*program, *x, *staging);
        Matmul<F, true>{*first, *staging, *inner, program->threads, kind}.add_to(*program);
        Matmul<F, false>{*second, *inner, *out, program->threads}.add_to(*program);
    });
}

int matmul_items(const Packed& weight, bool gated) {
    return gated ? Matmul<Float32, true>{weight, {}, {}, 1}.groups_per_run
                 : Matmul<Float32, false>{weight, {}, {}, 1}.groups_per_run;
}

void matmul_item(const Packed& weight, bool gated, Activation kind, View words, View out, int item, int rows) {
    with_format(weight.dtype, [&](auto format) {
        using F = decltype(format);
        if (gated) Matmul<F, true>{weight, words, out, 1, kind}.work(item, rows);
        else Matmul<F, false>{weight, words, out, 1}.work(item, rows);
    });
}

void octavo_pack(Program* program, const void* source, Dtype dtype, int64_t row_stride, int64_t column_stride,
                 const Packed* packed, int first) {
    with_format(dtype, [&](auto from) {
        with_format(packed->dtype, [&](auto to) {
            using From = decltype(from);
            using To = decltype(to);
            program->add_rows(4096 / PANEL, [=, weight = *packed](int row) {
                auto values = static_cast<const typename From::Element*>(source) + row * row_stride;
                char* panel = panel_of<To>(weight, first + row);
                int lane = (first + row) % PANEL, input = 0, inputs = weight.inputs;
                // The usual case, and most of a model's loading time: a step's inputs move as one word.
                if (std::is_same_v<From, To> && column_stride == 1)
                    for (auto* slot = &element<To>(panel, lane, 0); input + To::DEPTH <= inputs; input += To::DEPTH)
                        memcpy(slot + input * PANEL, values + input, To::DEPTH * sizeof *slot);
                for (; input < inputs; input++) {
                    auto& slot = element<To>(panel, lane, input);
                    if constexpr (std::is_same_v<From, To>) slot = values[input * column_stride];
                    else slot = To::narrow(From::widen(values[input * column_stride]));
                }
            });
        });
    });
}

void octavo_embed(Program* program, const int32_t* ids, const Packed* packed, const View* out) {
    with_format(packed->dtype, [&](auto format) {
        using F = decltype(format);
        program->add_rows(out->width * PANEL, [=, weight = *packed, out = *out](int row) {
            // Padding, and the step after a failed draw, may carry any id.
            int id = std::clamp(ids[row], 0, weight.outputs - 1);
            char* panel = panel_of<F>(weight, id);
            for (int i = 0; i < weight.inputs; i++) out.at(row)[i] = F::widen(element<F>(panel, id % PANEL, i));
        });
    });
}
