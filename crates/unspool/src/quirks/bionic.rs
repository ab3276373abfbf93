//! Android's C library, whose 32-bit ARM threads begin with a link register of zero.
//!
//! ```text
//!     mov lr, #0          @ in __bionic_clone; for the first thread the kernel has done it
//!     b   __start_thread
//! ```
//!
//! `.ARM.exidx` cannot say that a function has no caller, so the function saves and describes that zero like
//! any return address, and a whole stack would end as `unmapped`. Test: `a_thread_of_android_ends_at_a_zero`.

use crate::CodeAddress;
use crate::sources::{Image, Scratch, code};

/// Whether the ARM frame at this module address is a root, given that its return address is zero. A smashed stack
/// has zeros too, so the function must be one that never returns, or have no code to show that it does.
pub(crate) fn is_root_at_zero(
    image: Image<'_>,
    scratch: &mut Scratch,
    address: CodeAddress,
) -> bool {
    scratch
        .code
        .as_mut()
        .is_some_and(|scratch| !code::may_return(scratch, image, address))
}
