// Built for Windows it is a library, and built for Linux a program that maps that and calls its entry point.
#ifdef _WIN32
__declspec(dllexport) void count_on_windows(void) {
    for (volatile long turn = 0; turn < 300000; turn++) {
    }
}
#else
#include <fcntl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

int main(void) {
    int file = open("library.dll", O_RDONLY);
    char *image = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
    // By `e_lfanew` and `AddressOfEntryPoint`.
    void (*entry)(void) = (void (*)(void))(image + *(int *)(image + *(int *)(image + 0x3c) + 0x28));
    while (clock() < CLOCKS_PER_SEC / 20)
        entry();
}
#endif
