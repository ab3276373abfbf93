// A library whose builds differ only in NAME.
static void NAME(void) {
}

void *address(void) {
    return NAME;
}

#ifdef VERSIONED
void unversioned(void) {
}
__asm__(".symver unversioned, versioned@@V1, remove");
#endif
