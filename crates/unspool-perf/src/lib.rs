//! Linux perf records in, unwound stacks out.
