// libdwfl's unwinder over a snapshot. A Dwfl keeps the CIEs and FDEs that it has parsed.
#include <elfutils/libdwfl.h>
#include <stdlib.h>

#include "peer.h"

enum { THREAD = 1 };

struct peer {
    Dwfl *dwfl;
    const struct sample *sample;
    uint64_t *addresses;
    size_t count, capacity;
};

static int find_elf(Dwfl_Module *module, void **binary, const char *name, Dwarf_Addr base, char **path, Elf **elf) {
    (void)module, (void)name, (void)base, (void)path;
    *elf = elf_begin(((const struct binary *)*binary)->file, ELF_C_READ_MMAP_PRIVATE, NULL);
    return -1;
}

static int find_debuginfo(Dwfl_Module *module, void **binary, const char *name, Dwarf_Addr base, const char *file,
                          const char *link, GElf_Word crc, char **path) {
    (void)module, (void)binary, (void)name, (void)base, (void)file, (void)link, (void)crc, (void)path;
    return -1;
}

static pid_t next_thread(Dwfl *dwfl, void *peer, void **thread) {
    (void)dwfl;
    if (*thread) return 0;
    *thread = peer;
    return THREAD;
}

static bool memory_read(Dwfl *dwfl, Dwarf_Addr address, Dwarf_Word *value, void *peer) {
    (void)dwfl;
    return read_stack(((struct peer *)peer)->sample, address, value);
}

static bool set_initial_registers(Dwfl_Thread *thread, void *peer) {
    return dwfl_thread_state_registers(thread, 0, REGISTER_COUNT, ((struct peer *)peer)->sample->registers);
}

static int store_frame(Dwfl_Frame *frame, void *argument) {
    struct peer *peer = argument;
    if (!dwfl_frame_pc(frame, &peer->addresses[peer->count], NULL)) return DWARF_CB_ABORT;
    return ++peer->count < peer->capacity ? DWARF_CB_OK : DWARF_CB_ABORT;
}

void *libdw_open(const struct space *space) {
    static const Dwfl_Callbacks files = {.find_elf = find_elf, .find_debuginfo = find_debuginfo};
    static const Dwfl_Thread_Callbacks threads = {
        .next_thread = next_thread, .memory_read = memory_read, .set_initial_registers = set_initial_registers};
    struct peer *peer = calloc(1, sizeof *peer);
    if (!peer || !(peer->dwfl = dwfl_begin(&files))) abort();
    for (const struct binary *binary = space->binaries; binary < space->binaries + space->binary_count; binary++) {
        Dwfl_Module *module = dwfl_report_module(peer->dwfl, "binary", binary->start, binary->end);
        void **data;
        Dwarf_Addr bias;
        if (!module) abort();
        dwfl_module_info(module, &data, NULL, NULL, NULL, NULL, NULL, NULL);
        *data = (void *)binary;
        dwfl_module_getelf(module, &bias);
    }
    dwfl_report_end(peer->dwfl, NULL, NULL);
    dwfl_attach_state(peer->dwfl, NULL, THREAD, &threads, peer);
    return peer;
}

size_t libdw_walk(void *opened, const struct sample *sample, uint64_t *addresses, size_t capacity) {
    struct peer *peer = opened;
    *peer = (struct peer){peer->dwfl, sample, addresses, 0, capacity};
    addresses[0] = sample->registers[PC];
    dwfl_getthread_frames(peer->dwfl, THREAD, store_frame, peer);
    return peer->count ? peer->count : 1;
}

void libdw_close(void *opened) {
    dwfl_end(((struct peer *)opened)->dwfl);
    free(opened);
}
