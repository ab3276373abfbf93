// What a tracer's uprobes have changed in the thread (kernel/events/uprobes.c), so that the walk can undo it.
//
// A probed instruction runs from a copy in the kernel's `[uprobes]` page. A return probe replaces a function's return
// address with the start of that page, and only the kernel keeps the true one.
#pragma once

#include "sample.h"

static __noinline void note_uprobes(struct sample *sample) {
    struct task_struct *task = sample->task;
    struct header *header = &sample->cpu->header;
    if (!bpf_core_field_exists(task->utask)) return;
    struct uprobe_task *uprobes = task->utask;
    if (!uprobes) return;

    header->copied_instruction = uprobes->xol_vaddr;
    header->probed_instruction = uprobes->vaddr;
    if (is_after_breakpoint(header->pc)) header->flags |= AFTER_BREAKPOINT;

    header->return_trampoline = task->mm->uprobes_state.xol_area->vaddr;
    struct return_instance *probe = uprobes->return_instances;
    for (u32 index = 0; index < MAX_RETURN_PROBES && probe; index++, probe = probe->next) {
        header->return_probes[index] = (struct return_probe){probe->stack, probe->orig_ret_vaddr};
        header->return_probe_count = index + 1;
    }
}
