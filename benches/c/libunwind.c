// libunwind's remote API over a snapshot, with its cache on.
#include <libunwind-x86_64.h>
#include <stdlib.h>

#include "peer.h"

// Exported for perf and libunwind-ptrace, but in no header.
int _Ux86_64_dwarf_search_unwind_table(unw_addr_space_t, unw_word_t, unw_dyn_info_t *, unw_proc_info_t *, int, void *);

// The default of 128 rules thrashes on large programs.
enum { CACHED_RULES = 8192 };

struct peer {
    unw_addr_space_t unwinder;
    struct space space;
    const struct sample *sample;
    struct segment last;
};

static int find_proc_info(unw_addr_space_t unwinder, unw_word_t pc, unw_proc_info_t *info, int need, void *argument) {
    const struct space *space = &((struct peer *)argument)->space;
    for (const struct binary *binary = space->binaries; binary < space->binaries + space->binary_count; binary++) {
        if (pc < binary->start || pc >= binary->end || !binary->fde_count) continue;
        unw_dyn_info_t table = {.start_ip = binary->start, .end_ip = binary->end, .format = UNW_INFO_FORMAT_REMOTE_TABLE};
        table.u.rti.segbase = binary->eh_frame_hdr;
        table.u.rti.table_data = binary->eh_frame_hdr + 12;
        table.u.rti.table_len = binary->fde_count; // in words, and an entry is one
        return _Ux86_64_dwarf_search_unwind_table(unwinder, pc, &table, info, need, argument);
    }
    return -UNW_ENOINFO;
}

static int access_mem(unw_addr_space_t unwinder, unw_word_t address, unw_word_t *value, int write, void *argument) {
    struct peer *peer = argument;
    (void)unwinder;
    if (write) return -UNW_EINVAL;
    if (read_stack(peer->sample, address, value)) return 0;
    for (size_t next = 0; address < peer->last.start || address >= peer->last.end; next++) {
        if (next == peer->space.segment_count) return -UNW_EINVAL;
        peer->last = peer->space.segments[next];
    }
    const uint8_t *bytes = peer->last.bytes + (address - peer->last.start);
    *value = 0;
    if (peer->last.end - address >= 8) memcpy(value, bytes, 8);
    else memcpy(value, bytes, peer->last.end - address);
    return 0;
}

static int access_reg(unw_addr_space_t unwinder, unw_regnum_t number, unw_word_t *value, int write, void *argument) {
    (void)unwinder;
    if (write || number < 0 || number >= REGISTER_COUNT) return -UNW_EBADREG;
    *value = ((struct peer *)argument)->sample->registers[number];
    return 0;
}

static void put_unwind_info(unw_addr_space_t unwinder, unw_proc_info_t *info, void *argument) {
    (void)unwinder, (void)info, (void)argument;
}

static int get_dyn_info_list_addr(unw_addr_space_t unwinder, unw_word_t *address, void *argument) {
    (void)unwinder, (void)address, (void)argument;
    return -UNW_ENOINFO;
}

void *libunwind_open(const struct space *space) {
    unw_accessors_t accessors = {
        .find_proc_info = find_proc_info, .put_unwind_info = put_unwind_info,
        .get_dyn_info_list_addr = get_dyn_info_list_addr, .access_mem = access_mem, .access_reg = access_reg};
    struct peer *peer = calloc(1, sizeof *peer);
    if (!peer || !(peer->unwinder = unw_create_addr_space(&accessors, 0))) abort();
    peer->space = *space;
    unw_set_caching_policy(peer->unwinder, UNW_CACHE_GLOBAL);
    unw_set_cache_size(peer->unwinder, CACHED_RULES, 0);
    return peer;
}

size_t libunwind_walk(void *opened, const struct sample *sample, uint64_t *addresses, size_t capacity) {
    struct peer *peer = opened;
    unw_cursor_t cursor;
    size_t count = 0;
    peer->sample = sample;
    addresses[count++] = sample->registers[PC];
    if (unw_init_remote(&cursor, peer->unwinder, peer)) return count;
    while (count < capacity && unw_step(&cursor) > 0) unw_get_reg(&cursor, UNW_REG_IP, &addresses[count++]);
    return count;
}

void libunwind_close(void *opened) {
    struct peer *peer = opened;
    unw_set_cache_size(peer->unwinder, 1, 0); // destroying an address space does not free a large cache
    unw_destroy_addr_space(peer->unwinder);
    free(peer);
}
