// A program is a list of phases, and a pool of threads runs it from end to end in one go.
#pragma once
#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "api.h"
#include "simd.h"

// Its items may run in any order, on any thread. It starts when the phase before it is complete.
struct Phase {
    std::function<int(int rows)> count;
    std::function<void(int item, int rows)> work;
    std::vector<const char*> upcoming{};  // For each thread: weights to fetch while it waits for this phase.
};

struct alignas(64) Counter {
    std::atomic<int> value{0};
};

struct Program {
    Pool* pool;
    int threads;
    std::vector<Phase> phases{};

    // Of the current run. For each phase: how many items are done, then each thread's next item.
    int rows = 0;
    std::vector<int> items{};
    std::vector<Counter> counters{};

    // Keeps memory busy through the small phases between the last matmul and the one about to be added.
    void fetch_while_waiting(const std::vector<const char*>& starts) {
        for (auto phase = phases.rbegin(); phase != phases.rend() && phase->upcoming.empty(); ++phase)
            phase->upcoming = starts;
    }

    // Adds a phase that calls body(row) for each row. `cost` is a row's work, in floats.
    template <class Body> void add_rows(int cost, Body body) {
        int batch = std::max(1, 4096 / std::max(cost, 1));
        phases.push_back({[=](int rows) { return ceil_div(rows, batch); },
                          [=](int item, int rows) {
                              for (int row = item * batch; row < std::min(rows, (item + 1) * batch); row++) body(row);
                          }});
    }
};

// Each thread starts on its own share of a phase and then takes from the others'. A phase waits for its
// items and not for threads, so a thread that the system has put aside holds nobody up unless it has an item.
class Pool {
public:
    const int threads;

    explicit Pool(int threads) : threads(threads) {}
    ~Pool();
    void start();
    void run(Program&, int rows);

private:
    void serve(int thread);
    void take_part(Program&, int thread);

    std::vector<std::thread> workers;
    std::mutex running, sleeping;
    std::condition_variable wake;
    std::atomic<Program*> open{nullptr};
    std::atomic<uint64_t> runs{0};
    std::atomic<int> inside{0};
    std::atomic<bool> closing{false};
};
