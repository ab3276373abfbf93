// Keeping long copies to a small share of the program's time, and of the ring.
//
// A megabyte takes a good part of the time between two samples. So a long copy is a debt, which the thread pays off
// as it runs, and while the debt is too high its stacks are cut to SHORT_COPY. The CPU has a debt too, or else each
// of many short threads would run up its own.
#pragma once

#include "sample.h"

enum {
    // Long copies get one part in so many of a thread's CPU time. The interrupts and short copies take up to 3% at
    // 999 Hz in a virtual machine, so this keeps the sum under 5%.
    TIME_SHARE = 56,
    // In nanoseconds. It lasts until the recorder has walked the first long copies and marked their gaps.
    MAX_DEBT = 8000000,
    // What a thread is taken to have run before its first sample, at most.
    FIRST_RUN = 1000000,
    // What each sample earns of an event that is sampled every time, as switches are for `--off-cpu`. Their cost is
    // bound to no share of the time, and any one of them may stand for a long sleep.
    PER_OCCURRENCE = 16000,
    // The most that a chunk is taken to cost. A copy that took longer has lost its CPU to a hypervisor meanwhile.
    MAX_CHUNK_TIME = 4000,
    // The most that long copies take of one record, which leaves chunks for all that is planned after them.
    MAX_ROOM = 12 << 20,
};

// Pays off debts with the time that the thread has run, and gives the bytes that a long copy may have.
static __always_inline u64 room_for_long_copy(struct sample *sample, u64 period) {
    struct thread *thread = sample->thread;
    struct cpu *cpu = sample->cpu;
    u64 runtime = sample->task->se.sum_exec_runtime;
    u64 earned = (thread->runtime != 0 ? runtime - thread->runtime : min(runtime, FIRST_RUN)) / TIME_SHARE;
    if (period == 1) earned += PER_OCCURRENCE;
    thread->runtime = runtime;
    thread->debt -= min(thread->debt, earned);
    cpu->debt -= min(cpu->debt, earned);
    if (max(thread->debt, cpu->debt) > MAX_DEBT) return 0;

    // The last quarter of the ring is kept for short copies.
    u64 usable = bpf_ringbuf_query(&ring, BPF_RB_RING_SIZE) / 4 * 3;
    u64 used = bpf_ringbuf_query(&ring, BPF_RB_AVAIL_DATA);
    return min(usable - min(usable, used), MAX_ROOM);
}

// The first SHORT_COPY bytes are free, and so is a copy made in debt. Otherwise frequent samples would keep the debt
// high for ever.
static __always_inline void charge_long_copy(struct sample *sample) {
    struct cpu *cpu = sample->cpu;
    if (cpu->room == 0 || cpu->size <= SHORT_COPY) return;
    u64 time = (cpu->header.end_time - cpu->header.start_time) * (cpu->size - SHORT_COPY) / cpu->size;
    time = min(time, cpu->chunk * MAX_CHUNK_TIME);
    sample->thread->debt += time;
    cpu->debt += time;
    if (cpu->size > 4ULL * SHORT_COPY) sample->shared->has_long_copy = true;
}
