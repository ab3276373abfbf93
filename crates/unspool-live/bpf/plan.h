// Listing the areas of memory to copy. A record's size must be known before any of it is written.
//
// What knows a runtime calls `plan_area` for a struct that a walk needs, and `plan_stack` for another stack.
#pragma once

#include "sample.h"

// Each gap starts another area. This many are kept for what is planned after the thread's stack.
enum { SPARE_AREAS = 8 };

// Adds these bytes to the record, unless it has no area left. `size` must be a multiple of 8.
static __noinline void plan_area(struct cpu *cpu, u64 address, u64 size) {
    u64 count = cpu->header.area_count;
    struct area *last = &cpu->header.areas[(count - 1) % MAX_AREAS];
    if (count != 0 && last->address + last->size == address) {
        last->size += size;
    } else if (count < MAX_AREAS) {
        cpu->header.areas[count] = (struct area){address, size};
        cpu->header.area_count++;
    } else {
        return;
    }
    cpu->size += size;
}

// The end of the chunk that holds `address`, or `end` if that comes first.
static __always_inline u64 chunk_end(u64 address, u64 end) {
    return min((address | (CHUNK - 1)) + 1, end);
}

// The end of the gap that starts at this address, or 0 if there is none.
static __always_inline u64 gap_end(struct shared *shared, u64 address) {
    u64 index = address / CHUNK % GAP_SETS;
    // The verifier does not know the range of a remainder.
    asm volatile("" : "+r"(index));
    if (index >= GAP_SETS) return 0;
    for (int way = 0; way < GAP_WAYS; way++) {
        struct gap *gap = &shared->gaps[index][way];
        if (gap->start != address || gap->end <= address) continue;
        u32 found = 0;
        bpf_probe_read_user(&found, sizeof found, (void *)gap->slot);
        if (found == gap->return_address) return gap->end;
    }
    return 0;
}

static long plan_chunk(u64 index, struct sample *sample) {
    struct cpu *cpu = sample->cpu;
    u64 address = cpu->address;
    if (address >= cpu->end) return BREAK;
    u64 resume = gap_end(sample->shared, address);
    if (index != 0 && resume != 0 && cpu->header.area_count < MAX_AREAS - SPARE_AREAS) {
        cpu->address = resume;
        return CONTINUE;
    }
    if (cpu->size >= cpu->limit) {
        cpu->header.flags |= THROTTLED;
        return BREAK;
    }
    cpu->address = chunk_end(address, cpu->end);
    plan_area(cpu, address, cpu->address - address);
    return CONTINUE;
}

// Adds a stack from its top to its end, but for its gaps.
static __always_inline void plan_stack(struct sample *sample, u64 top, u64 end) {
    struct cpu *cpu = sample->cpu;
    cpu->address = top & -8ULL;
    cpu->end = min(end & -8ULL, cpu->address + MAX_STACK);
    cpu->limit = max(cpu->size + SHORT_COPY, cpu->room);
    bpf_loop(MAX_STACK / CHUNK + 1, plan_chunk, sample, 0);
}
