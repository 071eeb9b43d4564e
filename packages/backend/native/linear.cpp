// Packed weights: packing, looking up rows, and the matmul.
#include "product.h"
#include "program.h"

namespace {

// A group of panels is used this many inputs at a time, so that it and the next one fit the L2 cache.
constexpr int SLICE_INPUTS = 1280;

template <class F> int64_t panel_bytes(const Packed& weight) {
    return int64_t(ceil_div(weight.inputs, F::DEPTH)) * STEP_BYTES<F>;
}

template <class F> char* panel_of(const Packed& weight, int output) {
    return weight.data + output / PANEL * panel_bytes<F>(weight);
}

}  // namespace

// Each thread owns a run of panels, and an item is a group of panels in one run.
struct Matmul {
    Packed weight;
    View words, out;
    int threads;
    int64_t panel_size;
    std::shared_ptr<Matmul> next{};

    int panels() const { return ceil_div(weight.outputs, PANEL); }
    int groups_per_run() const { return ceil_div(ceil_div(panels(), threads), GROUP_PANELS); }
    int run_start(int run) const { return int(int64_t(panels()) * run / threads); }
    const char* panel(int index) const { return weight.data + index * panel_size; }

    template <class F> void work(int item, int rows) const {
        int run = item / groups_per_run(), run_end = run_start(run + 1);
        int first = run_start(run) + item % groups_per_run() * GROUP_PANELS;
        int count = std::min(GROUP_PANELS, run_end - first);
        if (count <= 0) return;
        int steps = ceil_div(weight.inputs, F::DEPTH);
        int slice = ceil_div(steps, ceil_div(weight.inputs, SLICE_INPUTS));
        for (int step = 0; step < steps; step += slice) {
            const char* here = panel(first) + step * STEP_BYTES<F>;
            const char* after = step + slice < steps ? here + slice * STEP_BYTES<F> : panel(first + count);
            multiply<F>(rows, first, count, step, std::min(slice, steps - step), after - here);
        }
    }

    template <class F> void multiply(int rows, int first, int count, int step, int steps, int64_t ahead) const {
        const char* group[GROUP_PANELS];
        for (int p = 0; p < count; p++) group[p] = panel(first + p) + step * STEP_BYTES<F>;
        // The row tiles share the fetching of the next slice, so that memory is busy all the time.
        int tiles = ceil_div(rows, TILE_ROWS), pace = ceil_div(STEP_BYTES<F>, tiles);
        for (int t = 0; t < tiles; t++, ahead += pace * steps) {
            int row = rows * t / tiles;
            each_tile<F>(rows * (t + 1) / tiles - row, count, [&](auto& tile, int p) {
                int output = (first + p) * PANEL;
                float* sums = out.at(row) + output;
                if (step) tile.read(sums, out.row_stride);
                else if (weight.bias) tile.read(weight.bias + output, 0);
                else tile.clear();
                tile.add(words.at(row) + step * F::WORDS, words.row_stride, group + p, steps, ahead, pace);
                tile.write(sums, out.row_stride);
            });
        }
    }
};

void octavo_linear(Program* program, const View* x, const Packed* weight, const View* staging, const View* out) {
    with_format(weight->dtype, [&](auto format) {
        using F = decltype(format);
        program->add_rows(x->width, [x = *x, words = *staging](int row) {
            to_words<F>(x.at(row), x.width, 1, words.at(row));
        });
        auto matmul = std::make_shared<Matmul>(Matmul{*weight, *staging, *out, program->threads, panel_bytes<F>(*weight)});
        if (program->last_matmul) program->last_matmul->next = matmul;
        program->last_matmul = matmul;
        program->phases.push_back({[=](int) { return matmul->threads * matmul->groups_per_run(); },
                                   [=](int item, int rows) { matmul->template work<F>(item, rows); }});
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
                for (int input = 0; input < weight.inputs; input++) {
                    auto& slot = element<To>(panel, (first + row) % PANEL, input);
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
