//! Wine's system calls on x86-64, which are calls to its Unix side.
//!
//! ```text
//! NtOpenKey:  mov %rcx, %r10; mov $number, %eax
//!             testb $1, 0x7ffe0308; jne 1f
//!             syscall                  # never runs
//!             ret                      # the dispatcher returns here
//! 1:          ...; call *0x7ffe1000
//! ```
//!
//! The dispatcher moves its return address back, so that a debugger sees what it would on Windows.
//! No call precedes that address, and the walk would end with `bad_unwind_info` where it should end
//! with `stack_switch`. Test: `wines_dispatcher_returns_to_a_system_call`.

use crate::Arch;
use crate::sources::Image;

/// Whether a return address follows that `syscall`. The function has no frame.
pub(crate) fn follows_system_call(image: Image<'_>, address: u64) -> bool {
    const TEST_AND_CALL: &[u8] = b"\xf6\x04\x25\x08\x03\xfe\x7f\x01\x75\x03\x0f\x05";
    image.arch() == Arch::X86_64 && image.code_before(address).ends_with(TEST_AND_CALL)
}
