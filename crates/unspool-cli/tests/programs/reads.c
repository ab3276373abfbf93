// A 32-bit x86 program makes these system calls through its vdso.
#include <fcntl.h>
#include <time.h>
#include <unistd.h>

__attribute__((noipa)) int fill(int file) {
    static char buffer[1 << 20];
    return read(file, buffer, sizeof buffer) > 0;
}

int main(void) {
    int file = open("/dev/zero", O_RDONLY);
    while (fill(file) && clock() < CLOCKS_PER_SEC / 3) {
    }
    return 0;
}
