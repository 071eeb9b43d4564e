// Adapters: each row adds the low-rank changes of the adapter that its slot names.
#include "product.h"
#include "program.h"

namespace {

constexpr int MOST_RUN = 4 * TILE_ROWS, STEPS_AHEAD = 16;

// A few rows times a whole weight. The rows of `sums` are padded to whole panels.
template <class F> void multiply(const Packed& weight, View words, View sums, int rows) {
    int steps = ceil_div(weight.inputs, F::DEPTH), panels = ceil_div(weight.outputs, PANEL);
    int64_t panel_bytes = int64_t(steps) * STEP_BYTES<F>;
    int64_t ahead = steps > STEPS_AHEAD ? STEPS_AHEAD * STEP_BYTES<F> : 2 * GROUP_PANELS * panel_bytes;
    for (int first = 0; first < panels; first += GROUP_PANELS) {
        const char* group[GROUP_PANELS];
        for (int p = 0; p < GROUP_PANELS; p++) group[p] = weight.data + (first + p) * panel_bytes;
        for (int row = 0; row < rows; row += TILE_ROWS)
            each_tile<F>(
                std::min(TILE_ROWS, rows - row), std::min(GROUP_PANELS, panels - first), [&](auto& tile, int p) {
                    tile.clear();
                    tile.add(words.at(row), words.row_stride, group + p, 0, steps, ahead, row ? 0 : STEP_BYTES<F>);
                    tile.write(sums.at(row) + (first + p) * PANEL, sums.row_stride);
                });
    }
}

template <class F> void apply(const LowRank& change, View x, View out, int rows) {
    thread_local std::vector<Vec> scratch;
    int stride = round_up(std::max({x.width, change.down.outputs, change.up.outputs}), PANEL);
    scratch.resize(std::max<size_t>(scratch.size(), 2 * rows * stride / LANES));
    View words{reinterpret_cast<float*>(scratch.data()), stride}, sums{words.at(rows), stride};
    for (const Packed* weight : {&change.down, &change.up}) {
        for (int row = 0; row < rows; row++) to_words<F>(x.at(row), weight->inputs, 1, words.at(row));
        multiply<F>(*weight, words, sums, rows);
        x = sums;
    }
    for (int row = 0; row < rows; row++) {
        float* target = out.at(row) + change.first;
        each_vector(change.up.outputs, [&](int i, int lanes) {
            store(target + i, load(target + i, lanes) + load(sums.at(row) + i), lanes);
        });
    }
}

}  // namespace

void octavo_add_low_rank(Program* program, const View* x, const int32_t* slots, const LowRank* changes, int adapters,
                         int each, const View* out) {
    auto table = std::make_shared<std::vector<LowRank>>(changes, changes + adapters * each);
    program->phases.push_back({[=](int rows) { return rows * each; },
                               [=, x = *x, out = *out](int item, int rows) {
                                   // Neighbouring rows of one adapter are done together, by the item of the first.
                                   int row = item / each, slot = slots[row], end = row + 1;
                                   if (slot < 0 || slot >= adapters || (row % MOST_RUN && slots[row - 1] == slot))
                                       return;
                                   const LowRank& change = (*table)[slot * each + item % each];
                                   if (!change.down.data) return;
                                   while (end < rows && end % MOST_RUN && slots[end] == slot) end++;
                                   with_format(change.down.dtype, [&](auto format) {
                                       apply<decltype(format)>(change, {x.at(row), x.row_stride, 0, 1, x.width},
                                                               {out.at(row), out.row_stride}, end - row);
                                   });
                               }});
}
