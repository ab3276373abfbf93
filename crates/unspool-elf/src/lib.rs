//! ELF files as unspool modules: loading them, finding them, and reading core dumps.
