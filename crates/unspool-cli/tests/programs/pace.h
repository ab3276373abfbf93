// Keeps a program from running ahead of its recorder, however busy the machine is.
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

// The size of the recording that the variable PACE names, or 0 without that.
static off_t recorded(void) {
    struct stat file;
    return getenv("PACE") && stat(getenv("PACE"), &file) == 0 ? file.st_size : 0;
}

// Waits until the recording is no longer of that size. A recorder that has failed is not waited for forever.
static void await_recorder(off_t size) {
    for (int turn = 0; size && recorded() == size; turn++) {
        if (turn == 100000) exit(1);
        usleep(5000);
    }
}
