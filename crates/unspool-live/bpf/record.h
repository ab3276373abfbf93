// Writing a record into the ring, as it has been planned.
#pragma once

#include "excerpts.h"
#include "plan.h"
#include "python.h"

// Before Linux 6.15 a reservation in an NMI, where hardware counters overflow, only tries the ring's lock. Another CPU
// holds that for some tens of nanoseconds at a time.
enum { RESERVE_ATTEMPTS = 64 };

static long copy_chunk(u64 index, struct sample *sample) {
    (void)index;
    struct cpu *cpu = sample->cpu;
    if (cpu->address >= cpu->end) {
        u64 next = cpu->area++;
        if (next >= cpu->header.area_count) return BREAK;
        struct area *area = &cpu->header.areas[next % MAX_AREAS];
        cpu->address = area->address;
        cpu->end = area->address + area->size;
    }
    u64 address = cpu->address;
    u64 size = chunk_end(address, cpu->end) - address;
    void *bytes = bpf_dynptr_data(&sample->record, cpu->offset, CHUNK);
    if (!bytes || size > CHUNK) return BREAK;
    // This never faults a page in. Where it fails it writes zeros.
    bool is_hole = bpf_probe_read_user(bytes, size, (void *)address) != 0;
    cpu->address += size;
    cpu->offset += size;

    u64 chunk = cpu->chunk++ % MAX_CHUNKS;
    if (is_hole) {
        cpu->header.holes[chunk / 64] |= 1ULL << chunk % 64;
        cpu->header.flags |= HAS_HOLES;
    }
    return CONTINUE;
}

// Breaks once the record is written. The verifier wants a reservation ended in the function that made it.
static long try_write_record(u64 attempt, struct sample *outer) {
    (void)attempt;
    struct sample sample = {.cpu = outer->cpu, .shared = outer->shared};
    struct cpu *cpu = sample.cpu;
    u64 excerpts = room_for_excerpts(&sample);
    // The verifier gives out only slices of a fixed size, so the last chunk needs room for a whole one.
    u64 size = sizeof(struct header) + cpu->size + CHUNK + excerpts + room_for_pieces(cpu);
    if (bpf_ringbuf_reserve_dynptr(&ring, size, 0, &sample.record) != 0) {
        bpf_ringbuf_discard_dynptr(&sample.record, BPF_RB_NO_WAKEUP);
        return CONTINUE;
    }
    cpu->address = cpu->end = cpu->area = cpu->chunk = 0;
    cpu->offset = sizeof(struct header);
    cpu->header.excerpt_count = 0;
    __builtin_memset(cpu->header.holes, 0, sizeof cpu->header.holes);
    bpf_loop(MAX_CHUNKS, copy_chunk, &sample, 0);
    if (excerpts != 0) take_excerpts(&sample);
    if (cpu->walk.state_count != 0 && !take_python(&sample)) {
        bpf_ringbuf_discard_dynptr(&sample.record, BPF_RB_NO_WAKEUP);
        return CONTINUE;
    }
    cpu->header.end_time = bpf_ktime_get_ns();
    bpf_dynptr_write(&sample.record, 0, &cpu->header, sizeof cpu->header, 0);
    bpf_ringbuf_submit_dynptr(&sample.record, BPF_RB_NO_WAKEUP);
    return BREAK;
}

// Returns false if the ring has no room.
static __always_inline bool write_record(struct sample *sample) {
    bpf_loop(RESERVE_ATTEMPTS, try_write_record, sample, 0);
    return sample->cpu->header.end_time != 0;
}
