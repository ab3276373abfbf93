// The recorder's BPF program. It runs at each sample, before the kernel writes that, and copies the thread's stack
// into a ring. It does not unwind.
//
// It first plans which areas of memory a walk will need, and then writes them as one record. After a change, run
// `.ci/bpf --write` and commit the objects.

#include "go.h"
#include "record.h"
#include "sleepers.h"
#include "stacks.h"
#include "throttle.h"
#include "uprobes.h"

// The kernel lets only programs that the GPL may cover read a process's memory.
char LICENSE[] SEC("license") = "Dual MIT/GPL";

static __always_inline struct thread *current_thread(void) {
    u64 id = bpf_get_current_pid_tgid();
    u32 slot = id % THREADS;
    struct thread *thread = bpf_map_lookup_elem(&threads, &slot);
    if (thread && thread->id != id) *thread = (struct thread){.id = id};
    return thread;
}

// The recorder needs this to tell how many samples there should have been.
static __always_inline void count_switches(struct sample *sample) {
    u64 before = sample->thread->switches, now = sample->task->nvcsw + sample->task->nivcsw;
    if (before != 0 && now > before) __sync_fetch_and_add(&sample->shared->switches, now - before);
    sample->thread->switches = sample->cpu->header.switches = now;
}

// `exit` takes a thread's memory away. `execve` swaps in the new program's, and sets `end_code` just before it gives
// the thread new registers.
static __always_inline bool has_stack(struct task_struct *task) {
    struct mm_struct *memory = task->mm;
    return memory && memory->end_code != 0;
}

// Returns false if the sample is to be left out.
static __always_inline bool plan(struct sample *sample) {
    u64 sp = sample->registers.sp;
    struct go go = {0};
    find_go(sample, &go);
    u64 signal_end = signal_stack_end(sample->task, sp);
    u64 end = signal_end ?: go_stack_end(&go, sp) ?: stack_end(sample, sp);
    // Planning a deep stack takes time too, so the choice comes first.
    bool may_be_deep = end - sp > SHORT_COPY || go.g != 0 || signal_end != 0 || python_cost(sample) > SHORT_COPY;
    if (may_be_deep) sample->cpu->header.weight = weigh_deep_sample(sample, end - sp);
    if (sample->cpu->header.weight == 0) return false;

    plan_stack(sample, sp - RED_ZONE, end);
    if (go.g != 0) plan_go(sample, &go);
    if (signal_end != 0) plan_interrupted_stack(sample, signal_end);
    note_uprobes(sample);
    find_python(sample);
    if (may_be_deep && !(sample->cpu->header.flags & THROTTLED))
        sample->thread->deep_size = sample->cpu->size + python_cost(sample);
    return true;
}

// Returns 1 to let the kernel write the sample, which then has a record in the ring, or 0 to drop it.
SEC("perf_event")
int unspool(struct context *context) {
    u32 first = 0;
    struct sample sample = {
        .task = bpf_get_current_task_btf(),
        .thread = current_thread(),
        .cpu = bpf_map_lookup_elem(&cpus, &first),
        .shared = bpf_map_lookup_elem(&shared, &first),
        .is_occurrence = context->sample_period == 1,
    };
    // aya goes on without relocating if it cannot parse the kernel's BTF. The verifier refuses this call.
    if (bpf_core_field_exists(sample.task->not_relocated)) bpf_ringbuf_query(NULL, 0);
    if (!sample.thread || !sample.cpu || !sample.shared) return 0;

    struct cpu *cpu = sample.cpu;
    struct header *header = &cpu->header;
    __builtin_memset(header, 0, __builtin_offsetof(struct header, areas));
    header->start_time = bpf_ktime_get_ns();
    header->cpu = bpf_get_smp_processor_id();
    read_registers(sample.task, &sample.registers);
    header->weight = 1;
    header->sp = sample.registers.sp;
    header->pc = sample.registers.pc;
    header->vector_granules = sample.registers.vector_granules;

    count_switches(&sample);
    cpu->size = cpu->walk.state_count = 0;
    cpu->room = room_for_long_copy(&sample);
    if (!has_stack(sample.task)) {
        header->flags |= NO_STACK;
    } else if (!plan(&sample)) {
        __sync_fetch_and_add(&sample.shared->left_out, 1);
        return 0;
    }

    if (!write_record(&sample)) {
        __sync_fetch_and_add(&sample.shared->lost, 1);
        return 0;
    }
    note_pieces(&sample);
    charge_long_copy(&sample);
    return 1;
}
