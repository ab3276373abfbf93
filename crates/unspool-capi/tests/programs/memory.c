// Walks its own stack as if it were another process's, with no file: main > qsort > compare > jitted > inspect.
#define _GNU_SOURCE
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <unspool.h>

#include "jit.h"

#define OK(call) assert((call) == UNSPOOL_OK)
#ifdef __x86_64__
#define ARCH UNSPOOL_ARCH_X86_64
#else
#define ARCH UNSPOOL_ARCH_AARCH64
#endif

// Reads of the 64 KiB from here fail.
static uint64_t hole;

static bool read_file(void *file, uint64_t address, void *buffer, size_t length) {
    return (address + length <= hole || address >= hole + (1 << 16)) &&
           pread(*(int *)file, buffer, length, (off_t)address) == (ssize_t)length;
}

static int own_memory;
static const unspool_memory memory = {sizeof memory, read_file, &own_memory};

static int add_binary(struct dl_phdr_info *info, size_t size, void *space) {
    (void)size;
    unspool_module *module = NULL;
    for (const Elf64_Phdr *it = info->dlpi_phdr; it < info->dlpi_phdr + info->dlpi_phnum; it++) {
        uint64_t start = info->dlpi_addr + it->p_vaddr;
        if (it->p_type != PT_LOAD) continue;
        if (!module) OK(unspool_module_read(&memory, start, NULL, &module));
        if (it->p_flags & PF_X) OK(unspool_space_map(space, start, start + it->p_filesz, it->p_offset, module));
    }
    unspool_module_free(module);
    return 0;
}

static const char *name_at(const unspool_space *space, uint64_t address) {
    unspool_symbolizer *symbolizer;
    const unspool_names *names;
    OK(unspool_symbolizer_new(NULL, &symbolizer));
    OK(unspool_symbolize(symbolizer, space, address, &names));
    return names->functions[names->count - 1].name ?: "";
}

static int inspect(void) {
    uint64_t addresses[32], truth[32];
    uint8_t methods[32];
    unspool_trace trace = {.size = sizeof trace, .capacity = 32, .addresses = addresses, .methods = methods};
    unspool_cursor cursor = {.size = sizeof cursor};
    unspool_unwinder *unwinder;
    unspool_space *space;
    ucontext_t context;
    size_t pieces;
    getcontext(&context);
    OK(unspool_registers_of_context(&cursor.registers, &context, &cursor.stack_pointer));
    OK(unspool_unwinder_new(NULL, &unwinder));
    OK(unspool_space_new(NULL, &space));
    dl_iterate_phdr(add_binary, space);
    // Only the dynamic section, which the loader has relocated, leads to this name.
    assert(!strcmp(name_at(space, (uintptr_t)unspool_step), "unspool_step"));

    OK(unspool_unwind_memory(unwinder, space, &cursor.registers, &memory, &trace));
    assert(trace.count == 1 && trace.end == UNSPOOL_END_UNMAPPED);
    OK(unspool_space_read_jit(space, ARCH, &memory, 0, &pieces));
    assert(pieces == 0);
    OK(unspool_space_read_jit(space, ARCH, &memory, (uintptr_t)&__jit_debug_descriptor, &pieces));
    OK(unspool_unwind_memory(unwinder, space, &cursor.registers, &memory, &trace));
    assert(pieces == 1 && trace.end == UNSPOOL_END_ROOT && methods[2] == UNSPOOL_METHOD_CFI);
    assert(!strcmp(name_at(space, addresses[1] - 1), "jitted"));
    for (hole = cursor.stack_pointer; hole < cursor.stack_pointer + 4096; hole += 8) {
        unspool_cursor copy = cursor;
        OK(unspool_unwind_memory(unwinder, space, &cursor.registers, &memory, &trace));
        for (size_t i = 0; i < trace.count; i++)
            OK(unspool_step_memory(unwinder, space, &copy, &memory));
        assert(copy.end == trace.end && copy.end_address == trace.end_address);
    }
    hole = 0;
    OK(unspool_unwind_memory(unwinder, space, &cursor.registers, &memory, &trace));
    assert(unspool_backtrace((void **)truth, 32) == (int)trace.count);
    for (size_t i = 1; i < trace.count; i++) {
        OK(unspool_step_memory(unwinder, space, &cursor, &memory));
        assert(!cursor.end && cursor.address == addresses[i] && addresses[i] == truth[i]);
    }

    // The program's file has the descriptor's symbol.
    OK(unspool_space_of_process(getpid(), NULL, &space));
    OK(unspool_space_read_jit(space, ARCH, &memory, 0, &pieces));
    assert(pieces == 1);

    unspool_module *module;
    assert(unspool_module_read(&memory, 4096, NULL, &module) == UNSPOOL_ERROR_FORMAT);
    assert(strstr(unspool_last_error(), "0x1000 cannot be read"));
    assert(unspool_module_read(&memory, (uintptr_t)truth, NULL, &module) == UNSPOOL_ERROR_FORMAT);
    assert(strstr(unspool_last_error(), "not an ELF file"));
    assert(unspool_step_memory(unwinder, space, &cursor, &(unspool_memory){.size = sizeof memory}) ==
           UNSPOOL_ERROR_ARGUMENT);
    return puts("done");
}

static int compare(const void *left, const void *right) {
    return load_jitted()(inspect) + (left < right);
}

int main(void) {
    own_memory = open("/proc/self/mem", O_RDONLY);
    qsort((int[]){1, 2}, 2, sizeof(int), compare);
}
