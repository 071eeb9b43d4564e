// Ops that treat each row alone: norms, RoPE and activations.
#include "program.h"

namespace {

INLINE Vec times_sigmoid(Vec x, Vec argument) { return x / (1 + exp2(min(splat(126), argument * -LOG2_E))); }

// x times the normal distribution function, by Abramowitz and Stegun's formula 7.1.26.
INLINE Vec gelu(Vec x) {
    Vec z = max(-x, x) * 0.70710678f, t = 1 / fma(z, splat(0.3275911f), splat(1));
    Vec series = splat(1.061405429f);
    for (float c : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = fma(series, t, splat(c));
    Vec tail = 0.5f * series * t * exp2(z * z * -LOG2_E);
    return x * (x < 0 ? tail : 1 - tail);
}

INLINE Vec activate(Vec x, Activation kind) {
    switch (kind) {
        case SILU: return times_sigmoid(x, x);
        case GELU: return gelu(x);
        case GELU_TANH: return times_sigmoid(x, x * fma(x * x, splat(0.0713548163f), splat(1.5957691216f)));
        default: return max(Vec{}, x);
    }
}

void normalize(const float* x, int width, const float* weight, const float* bias, float epsilon, bool centered,
               float* out) {
    Vec sum{}, squares{};
    if (centered) each_vector(width, [&](int i, int lanes) { sum += load(x + i, lanes); });
    float mean = sum_lanes(sum) / width;
    each_vector(width, [&](int i, int lanes) {
        Vec value = lane_ids() < lanes ? load(x + i, lanes) - mean : Vec{};
        squares = fma(value, value, squares);
    });
    float scale = 1 / std::sqrt(sum_lanes(squares) / width + epsilon);
    each_vector(width, [&](int i, int lanes) {
        Vec value = (load(x + i, lanes) - mean) * scale * load(weight + i, lanes);
        store(out + i, bias ? value + load(bias + i, lanes) : value, lanes);
    });
}

}  // namespace

void octavo_norm(Program* program, const View* x, const View* residual, const float* weight, const float* bias,
                 float epsilon, int centered, const View* out) {
    View total = residual ? *residual : *x;
    program->add_rows(x->heads * x->width, [=, x = *x, out = *out](int row) {
        for (int head = 0; head < x.heads; head++) {
            float *sum = total.at(row, head), *addend = x.at(row, head);
            if (residual)
                each_vector(x.width, [&](int i, int lanes) {
                    store(sum + i, load(sum + i, lanes) + load(addend + i, lanes), lanes);
                });
            normalize(sum, x.width, weight, bias, epsilon, centered, out.at(row, head));
        }
    });
}

void octavo_rope(Program* program, const View* x, const int32_t* positions, const float* table, int half) {
    program->add_rows(x->heads * x->width, [=, x = *x](int row) {
        const float* angles = table + int64_t(positions[row]) * 2 * half;
        for (int head = 0; head < x.heads; head++) {
            float* values = x.at(row, head);
            each_vector(half, [&](int i, int lanes) {
                Vec cos = load(angles + i, lanes), sin = load(angles + half + i, lanes);
                Vec a = load(values + i, lanes), b = load(values + half + i, lanes);
                store(values + i, a * cos - b * sin, lanes);
                store(values + half + i, b * cos + a * sin, lanes);
            });
        }
    });
}

void octavo_activate(Program* program, const View* x, const View* factor, Activation kind, const View* out) {
    View other = factor ? *factor : View{};
    program->add_rows(x->width * 2, [=, x = *x, out = *out](int row) {
        each_vector(x.width, [&](int i, int lanes) {
            Vec value = activate(load(x.at(row) + i, lanes), kind);
            store(out.at(row) + i, other.data ? value * load(other.at(row) + i, lanes) : value, lanes);
        });
    });
}
