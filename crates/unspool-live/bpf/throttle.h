// Keeping long copies to a small share of the program's time, and of the ring.
//
// A megabyte takes a good part of the time between two samples. So a long copy is a debt, which the thread pays off
// as it runs. The CPU has a debt too, or else each of many short threads would run up its own.
//
// While the debt is high, deep stacks are sampled less often: of each N in a row one is chosen at random, and stands
// for all N. So every stack is whole, and the weights are unbiased. An event that is sampled every time, as switches
// are for `--off-cpu`, has no sample to spare, so its stacks are cut to SHORT_COPY instead.
#pragma once

#include "sample.h"

enum {
    // Long copies get one part in so many of a thread's CPU time. The interrupts and short copies take up to 3% at
    // 999 Hz in a virtual machine, so this keeps the sum well under 5%.
    TIME_SHARE = 100,
    // In nanoseconds: the debt at which samples begin to be left out, and that at which stacks are cut.
    FREE_DEBT = 4000000,
    MAX_DEBT = 8000000,
    // N grows by one with each 2^38 of bytes times nanoseconds: with each MiB of stack and quarter millisecond of debt.
    WEIGHT_SHIFT = 38,
    // What a thread is taken to have run before its first sample, at most.
    FIRST_RUN = 1000000,
    // What each sample earns of an event that is sampled every time. Their cost is bound to no share of the time, and
    // any one of them may stand for a long sleep.
    PER_OCCURRENCE = 16000,
    // The most that a chunk is taken to cost. A copy that took longer has lost its CPU to a hypervisor meanwhile.
    MAX_CHUNK_TIME = 4000,
    // The most that long copies take of one record, which leaves chunks for all that is planned after them.
    MAX_ROOM = 12 << 20,
};

// Pays off debts with the time that the thread has run, and gives the bytes that a long copy may have.
static __always_inline u64 room_for_long_copy(struct sample *sample) {
    struct thread *thread = sample->thread;
    struct cpu *cpu = sample->cpu;
    u64 runtime = sample->task->se.sum_exec_runtime;
    u64 earned = (thread->runtime != 0 ? runtime - thread->runtime : min(runtime, FIRST_RUN)) / TIME_SHARE;
    if (sample->is_occurrence) earned += PER_OCCURRENCE;
    thread->runtime = runtime;
    thread->debt -= min(thread->debt, earned);
    cpu->debt -= min(cpu->debt, earned);
    if (sample->is_occurrence && max(thread->debt, cpu->debt) > MAX_DEBT) return 0;

    // The last quarter of the ring is kept for short copies.
    u64 usable = bpf_ringbuf_query(&ring, BPF_RB_RING_SIZE) / 4 * 3;
    u64 used = bpf_ringbuf_query(&ring, BPF_RB_AVAIL_DATA);
    return min(usable - min(usable, used), MAX_ROOM);
}

// How many samples this one stands for, or 0 if it is to be left out. Its stacks may have up to `span` bytes.
static __always_inline u64 weigh_deep_sample(struct sample *sample, u64 span) {
    struct thread *thread = sample->thread;
    if (sample->is_occurrence) return 1;
    if (thread->remaining == 0) {
        u64 debt = max(max(thread->debt, sample->cpu->debt), FREE_DEBT) - FREE_DEBT;
        // A ring that is over an eighth full counts as a debt, so that the recorder catches up before a stack is cut.
        u64 eighth = bpf_ringbuf_query(&ring, BPF_RB_RING_SIZE) / 8;
        debt += (max(bpf_ringbuf_query(&ring, BPF_RB_AVAIL_DATA), eighth) - eighth) * (MAX_DEBT / 8) / eighth;
        u64 size = max(thread->deep_size ?: min(span, MAX_STACK), SHORT_COPY) - SHORT_COPY;
        thread->weight = thread->remaining = 1 + (size * debt >> WEIGHT_SHIFT);
        thread->chosen = bpf_get_prandom_u32() % thread->weight;
    }
    return --thread->remaining == thread->chosen ? thread->weight : 0;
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
