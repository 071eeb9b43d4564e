// The matmul an item at a time, for ops that choose their weights while they run.
#pragma once
#include "api.h"

// Items may run in any order, but each fetches the weights of the next. If `gated`, `out` takes words.
int matmul_items(const Packed&, bool gated);
void matmul_item(const Packed&, bool gated, Activation, View words, View out, int item, int rows);
