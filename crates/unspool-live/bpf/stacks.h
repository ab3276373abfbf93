// Where a thread's stack ends. The kernel knows that only of the main thread's and of the alternate signal stack.
#pragma once

#include "plan.h"

enum {
    // The kernel maps nothing else this close below the main thread's stack (`MIN_GAP`).
    MAIN_STACK_GAP = 128 << 20,
    // How far a mapping is taken to reach if the kernel cannot say.
    UNKNOWN_MAPPING = 1 << 20,
    // The kernel's signal frame has the vector registers above the `ucontext_t`: 11 KiB with AMX, and more with SME.
    MAX_SIGNAL_FRAME = 16 << 10,
};

static long note_mapping(struct task_struct *task, struct vm_area_struct *mapping, struct sample *sample) {
    (void)task;
    sample->thread->mapping_start = mapping->vm_start;
    sample->thread->mapping_end = mapping->vm_end;
    return 0;
}

// `bpf_find_vma` fails while any thread changes mappings, and costs an interrupt, so the thread keeps its answer.
static __always_inline u64 mapping_end(struct sample *sample, u64 address) {
    struct thread *thread = sample->thread;
    if (thread->mapping_start <= address && address < thread->mapping_end) return thread->mapping_end;
    if (bpf_find_vma(sample->task, address, note_mapping, sample, 0) != 0) return address + UNKNOWN_MAPPING;
    return thread->mapping_end;
}

// The end of the stack that holds `sp`. A mapping's end says nothing of it: the kernel merges a mapping with its
// neighbours, and `mlock`, `madvise` or `mprotect` on a local variable splits one.
static __noinline u64 stack_end(struct sample *sample, u64 sp) {
    // The main thread's stack starts at the program's arguments.
    u64 arguments = sample->task->mm->start_stack + 64;
    if (arguments - sp < MAIN_STACK_GAP) return arguments;

    // glibc, musl and bionic put the control block of any other thread above its stack, in the same mapping. The
    // mapping is looked up some way above sp, which is in the guard after an overflow.
    u64 control_block = sample->registers.thread_pointer;
    u64 guess = sp + sample->shared->guess;
    u64 id = sample->thread->id;
    bool is_main_thread = (u32)id == id >> 32;
    if (sp < control_block && control_block <= guess) return control_block;
    if (sp < control_block && !is_main_thread && control_block < mapping_end(sample, sp + SHORT_COPY))
        return control_block;

    // A stack of the program's own may lie anywhere in a heap of gigabytes.
    sample->cpu->header.flags |= END_IS_GUESS;
    return guess;
}

// The end of the alternate signal stack if `sp` is on that, and otherwise 0.
static __always_inline u64 signal_stack_end(struct task_struct *task, u64 sp) {
    u64 start = task->sas_ss_sp, size = task->sas_ss_size;
    return sp - start < size ? start + size : 0;
}

// The outermost signal frame is known by its `uc_stack`, which describes the stack that it is on.
static long find_interrupted_sp(u64 index, struct sample *sample) {
    (void)index;
    struct cpu *cpu = sample->cpu;
    cpu->address -= 8;
    if (read_word(cpu->address) != sample->task->sas_ss_sp) return CONTINUE;
    if (read_word(cpu->address + 16) != sample->task->sas_ss_size) return CONTINUE;
    cpu->end = read_word(cpu->address + UC_STACK_TO_SP);
    return BREAK;
}

// From a handler on the alternate stack, adds the stack that the signal interrupted.
static __always_inline void plan_interrupted_stack(struct sample *sample, u64 signal_stack_end) {
    struct cpu *cpu = sample->cpu;
    cpu->address = (signal_stack_end & -8ULL) - UC_STACK_TO_SP;
    cpu->end = 0;
    bpf_loop(min(signal_stack_end - sample->registers.sp, MAX_SIGNAL_FRAME) / 8, find_interrupted_sp, sample, 0);
    u64 sp = cpu->end;
    if (sp != 0) plan_stack(sample, sp - RED_ZONE, stack_end(sample, sp));
}
