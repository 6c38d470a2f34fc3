// Prefetches the data of the next stage, a few cache lines after each butterfly. The FFTs are compute-bound and the
// stages between them are memory-bound, so without prefetching the two would not overlap.
#pragma once

#include "../core/complex.h"

namespace promea::cpu {

class Prefetcher {
  public:
    // The range may be out of bounds: a prefetch never faults.
    PROMEA_INLINE void add_stream(const void* array, int64_t start_byte, int64_t bytes) {
        if (!array) return;
        const uintptr_t start = reinterpret_cast<uintptr_t>(array) + start_byte;
        streams[stream_count++] = {start, start + bytes};
    }

    template <int LineCount>
    PROMEA_INLINE void advance() {
#pragma GCC unroll 1
        for (int i = 0; i < stream_count; ++i) {
            const uintptr_t next = streams[i].next;
            if (next >= streams[i].end) continue;
            static_for<LineCount>(
                [&]<int line>()
                    PROMEA_LAMBDA { __builtin_prefetch(reinterpret_cast<const void*>(next + 64 * line), 0, 2); });
            streams[i].next = next + 64 * LineCount;
        }
    }

  private:
    struct {
        uintptr_t next, end;
    } streams[5];
    int stream_count = 0;
};

}  // namespace promea::cpu
