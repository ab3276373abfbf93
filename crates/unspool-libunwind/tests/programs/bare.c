// Built without CFI, or as libraries that differ only in the size of this frame.
#ifndef PAD
#define PAD 40
#endif

int bare(int (*call)(void)) {
    volatile char pad[PAD];
    pad[0] = 1;
    int result = call();
    return result + pad[0];
}
