//! Continuing a walk by the kernel's frame-pointer chain.

use std::collections::HashMap;

use unspool::{AddressSpace, Frame};
use unspool_elf::{Binaries, GoProgram};

/// The cache of [`GoPrograms`] is emptied at this size.
const MAX_BINARIES: usize = 256;

/// Go's function table of each binary that has one, by the binary's id.
#[derive(Default)]
pub struct GoPrograms(HashMap<u64, Option<GoProgram>>);

impl GoPrograms {
    /// In `mcall` a thread gives up its goroutine for the scheduler's stack. The frame pointer may still lead into
    /// that goroutine, which another thread can be running by then, so the chain must end there.
    pub fn is_in_mcall(
        &mut self,
        frame: &Frame,
        space: &AddressSpace,
        binaries: &Binaries,
    ) -> bool {
        let mut check = || {
            let located = binaries.locate(space, frame.lookup_address());
            let (binary, offset) = located.filter(|(binary, _)| binary.is_open())?;
            if self.0.len() >= MAX_BINARIES {
                self.0.clear();
            }
            let load = || binary.file()?.go_program();
            let program = self.0.entry(binary.id()).or_insert_with(load).as_ref()?;
            let function = program
                .table()
                .function_at(binary.module_address_of(offset)?)?;
            Some(function.name() == b"runtime.mcall")
        };
        check() == Some(true)
    }
}

/// The frames of the kernel's frame-pointer chain that come after the last of a walk.
///
/// The chain lacks the callers of functions that keep no frame pointer, and may be garbage. So it is taken
/// only if it has the walk's last two frames in a row, and as many of the last as the walk, for recursion.
pub fn continuation<'a>(walked: &[Frame], chain: &'a [Frame]) -> &'a [Frame] {
    let [.., callee, last] = walked else {
        return &[];
    };
    let is_last = |frame: &Frame| frame.address() == last.address();
    let earlier = walked.iter().filter(|frame| is_last(frame)).count() - 1;
    match (0..chain.len())
        .filter(|&index| is_last(&chain[index]))
        .nth(earlier)
    {
        Some(index @ 1..) if chain[index - 1].address() == callee.address() => &chain[index + 1..],
        _ => &[],
    }
}

#[cfg(test)]
mod tests {
    use unspool::{CodeAddress, Method};

    use super::*;

    #[test]
    fn the_kernels_chain_continues_a_walk_only_where_the_two_agree() {
        let frames = |addresses: &[u64]| -> Vec<_> {
            let frame = |&address| Frame::new(CodeAddress::Return(address), Method::Recorded);
            addresses.iter().map(frame).collect()
        };
        for (walked, chain, rest) in [
            (&[1, 2, 3][..], &[1, 2, 3, 4, 5][..], &[4, 5][..]),
            // The leaf keeps no frame pointer.
            (&[1, 2, 3, 4], &[1, 3, 4, 5], &[5]),
            (&[1, 2, 2, 2], &[1, 2, 2, 2, 2, 3], &[2, 3]),
            (&[1, 2, 3], &[1, 3, 4], &[]),
            (&[1, 2, 3], &[1, 9, 9], &[]),
            (&[1], &[1, 3], &[]),
        ] {
            assert_eq!(
                continuation(&frames(walked), &frames(chain)),
                frames(rest),
                "{walked:?}"
            );
        }
    }
}
