// Evidence of generated code.
//
// The recorder reads such code some milliseconds after the sample, when it may be other code. So the program copies an
// excerpt around the pc, and around each word of the stack that points into generated code. The recorder marks where
// that lies, in `shared.granules`.
#pragma once

#include "sample.h"

enum {
    MAX_EXCERPTS = 192,
    // How much of a record's areas is searched for addresses of generated code.
    MAX_SCAN = 256 << 10,
    // The words that one call of `scan_words` looks at.
    STRIDE = 8,
};

// Few frames are smaller than a quarter of an excerpt, so a shallow stack needs less room.
static __always_inline u64 room_for_excerpts(struct sample *sample) {
    if (!sample->shared->has_generated_code) return 0;
    return min(4 * sample->cpu->size + CHUNK, MAX_EXCERPTS * sizeof(struct excerpt));
}

static __always_inline bool is_generated(struct shared *shared, u64 address) {
    u64 granule = address >> GRANULE_BITS;
    return shared->granules[granule % GRANULES] == granule + 1;
}

static __noinline void take_excerpt(struct sample *sample, u64 address) {
    struct cpu *cpu = sample->cpu;
    // A recursion has the same few addresses many times.
    u64 *recent = &cpu->recent[(address + (address >> 5)) % RECENT_EXCERPTS];
    if (*recent == address || cpu->header.excerpt_count >= MAX_EXCERPTS) return;
    *recent = address;

    struct excerpt *excerpt = bpf_dynptr_data(&sample->record, cpu->offset, sizeof *excerpt);
    if (!excerpt) return;
    u64 start = address - EXCERPT_LEAD;
    if (bpf_probe_read_user(excerpt->bytes, EXCERPT_SIZE, (void *)start) != 0) {
        // A neighbouring page is not there, so move the excerpt into the address's own.
        u64 page = address & -(u64)CHUNK;
        start = min(max(start, page), page + CHUNK - EXCERPT_SIZE);
        if (bpf_probe_read_user(excerpt->bytes, EXCERPT_SIZE, (void *)start) != 0) return;
    }
    excerpt->address = address;
    excerpt->start = start;
    cpu->offset += sizeof *excerpt;
    cpu->header.excerpt_count++;
}

static long scan_words(u64 index, struct sample *sample) {
    u64 offset = sizeof(struct header) + index * STRIDE * sizeof(u64);
    u64 *words = bpf_dynptr_data(&sample->record, offset, STRIDE * sizeof(u64));
    if (!words) return BREAK;
    for (int at = 0; at < STRIDE; at++) {
        if (is_generated(sample->shared, words[at])) take_excerpt(sample, words[at]);
    }
    return CONTINUE;
}

// Appends the excerpts, once the areas are in the record.
static __always_inline void take_excerpts(struct sample *sample) {
    struct cpu *cpu = sample->cpu;
    __builtin_memset(cpu->recent, 0, sizeof cpu->recent);
    if (is_generated(sample->shared, cpu->header.pc)) take_excerpt(sample, cpu->header.pc);
    bpf_loop((min(cpu->size, MAX_SCAN) / sizeof(u64) + STRIDE - 1) / STRIDE, scan_words, sample, 0);
}
