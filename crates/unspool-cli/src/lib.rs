//! The unspool command: correct stacks from perf recordings and core dumps.
