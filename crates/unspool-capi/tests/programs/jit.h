// Plays a JIT compiler that has GDB's interface, with the file of `build-jitted`.
#include <assert.h>
#include <elf.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

struct jit_entry {
    struct jit_entry *next, *previous;
    const void *file;
    uint64_t size;
};

struct {
    uint32_t version, action;
    struct jit_entry *relevant, *first;
} __jit_debug_descriptor = {.version = 1};

typedef int jitted_fn(int (*)(void));

static jitted_fn *load_jitted(void) {
    enum { SIZE = 1 << 16 };
    static struct jit_entry entry;
    Elf64_Ehdr *file = mmap((void *)0x20000000, SIZE, PROT_READ | PROT_WRITE | PROT_EXEC,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    entry = (struct jit_entry){.file = file, .size = read(open("jitted", O_RDONLY), file, SIZE)};
    assert(entry.size > sizeof *file && entry.size < SIZE);
    __builtin___clear_cache((char *)file, (char *)file + SIZE);
    __jit_debug_descriptor.first = __jit_debug_descriptor.relevant = &entry;
    return (jitted_fn *)file->e_entry;
}
