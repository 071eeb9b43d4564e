// Ops on heads, for latent attention.
#include "linear.h"
#include "program.h"

void octavo_linear_by_head(Program* program, const View* x, const Packed* weights, const View* staging,
                           const View* out) {
    int heads = x->heads, each = matmul_items(*weights, false);
    program->add_rows(heads * x->width,
                      [x = *x, words = *staging, weights = std::vector(weights, weights + heads)](int row) {
                          for (int head = 0; head < x.heads; head++)
                              stage_row(weights[head], x.at(row, head), words.at(row, head));
                      });
    auto work = [each, words = *staging, out = *out, weights = std::vector(weights, weights + heads)](int item,
                                                                                                      int rows) {
        int head = item / each;
        matmul_item(weights[head], false, SILU, {words.at(0, head), words.row_stride},
                    {out.at(0, head), out.row_stride}, item % each, rows);
    };
    program->phases.push_back({[=](int) { return heads * each; }, work});
}

void octavo_concat(Program* program, const View* parts, int count, const View* out) {
    program->add_rows(out->heads * out->width, [parts = std::vector(parts, parts + count), out = *out](int row) {
        for (int head = 0; head < out.heads; head++) {
            float* next = out.at(row, head);
            for (const View& part : parts) next = std::copy_n(part.at(row, head), part.width, next);
        }
    });
}
