//! The instruction sets. Each turns bytes into the operations of [`ir`](super::ir).

#[cfg(feature = "analysis-aarch64")]
pub(super) mod aarch64;
#[cfg(feature = "analysis-arm")]
pub(super) mod arm;
pub(super) mod riscv64;
#[cfg(feature = "analysis-x86")]
pub(super) mod x86;
