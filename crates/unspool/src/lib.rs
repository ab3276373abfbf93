//! Turns a register dump and a stack snapshot into the call chain that was really there.
