// What the drivers of libunwind and libdw are given. src/contenders/c.rs has the same structs.
#include <stddef.h>
#include <stdint.h>
#include <string.h>

// One loaded segment of a binary, at its runtime addresses.
struct segment { uint64_t start, end; const uint8_t *bytes; };

struct binary {
    uint64_t start, end;
    uint64_t eh_frame_hdr, fde_count; // 0 without a search table
    int file;
};

struct space {
    const struct binary *binaries;
    size_t binary_count;
    const struct segment *segments;
    size_t segment_count;
};

enum { SP = 7, PC = 16, REGISTER_COUNT = 17 };

struct sample {
    uint64_t registers[REGISTER_COUNT]; // by DWARF number
    const uint8_t *stack;
    size_t stack_size;
};

static inline int read_stack(const struct sample *sample, uint64_t address, uint64_t *value) {
    uint64_t offset = address - sample->registers[SP];
    if (offset >= sample->stack_size || sample->stack_size - offset < 8) return 0;
    memcpy(value, sample->stack + offset, 8);
    return 1;
}
