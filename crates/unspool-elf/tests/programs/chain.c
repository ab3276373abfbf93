// Writes its own state three calls deep, then waits until its input closes.
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <ucontext.h>
#include <unistd.h>

static struct {
    uint64_t callers[3], stack_address, stack_size;
    _Alignas(64) ucontext_t context;
} state;
static char *top;

static void write_all(const char *bytes, size_t size) {
    for (ssize_t done; size && (done = write(1, bytes, size)) > 0; size -= done) bytes += done;
}

__attribute__((noinline)) int leaf(void) {
    volatile char here[16] = {0};
    state.callers[0] = (uintptr_t)__builtin_return_address(0);
    getcontext(&state.context);
    state.stack_address = (uintptr_t)here - 256;
    state.stack_size = (uintptr_t)top - state.stack_address;
    uint64_t size = sizeof state;
    write_all((char *)&size, sizeof size);
    write_all((char *)&state, sizeof state);
    write_all((char *)(uintptr_t)state.stack_address, state.stack_size);
    return getchar() + here[0];
}

__attribute__((noinline)) int middle(int n) {
    volatile int pad[9] = {n};
    state.callers[1] = (uintptr_t)__builtin_return_address(0);
    return leaf() + pad[1];
}

int main(int argc, char **argv) {
    top = (char *)argv;
    state.callers[2] = (uintptr_t)__builtin_return_address(0);
    return middle(argc) == 12345;
}
