// A chain of calls that notes each true frame. Builds with another PAD have the same layout and
// other frame sizes, so the rules of one give wrong callers in the other.
#include <stdint.h>

struct truth {
    uintptr_t count;
    struct { uintptr_t sp, address; } frames[64];
};

#define LINK(name, next) \
    __attribute__((noinline)) void name(volatile struct truth *truth, int depth, void (*leaf)(void)) { \
        volatile char pad[PAD]; \
        truth->frames[truth->count].sp = (uintptr_t)__builtin_dwarf_cfa(); \
        truth->frames[truth->count].address = (uintptr_t)__builtin_return_address(0); \
        truth->count++; \
        for (int i = 0; i < 50; i++) pad[0] = i; \
        if (depth > 0) next(truth, depth - 1, leaf); else leaf(); \
        truth->count--; \
    }

void plugin_enter(volatile struct truth *truth, int depth, void (*leaf)(void));
LINK(plugin_inner, plugin_enter)
LINK(plugin_enter, plugin_inner)
