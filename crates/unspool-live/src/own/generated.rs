//! Code that the loader did not map: a JIT compiler's, in anonymous memory, a memfd or a file.
//!
//! A frame keeps the pages of its own function mapped. Their neighbours may be unmapped by another thread at any moment,
//! and no system call that a sandbox allows would copy them safely. So the analysis is first given only the frame's page,
//! and follows the code from there to a return. It gets more only where code fills that page to its end, as in an arena.

use std::ops::Range;

use unspool::CodeAddress;
use unspool::internal::{Module, PackedRule};

use super::machine::ARCH;
use super::scratch::Workspace;
use super::system::{self, PAGE, is_readable, page_of};
use super::{bounds, registered};

/// The pages on each side of the frame's that may be read.
const MARGIN: u64 = 4;
/// The least bytes on each side of an address that a cached rule is validated by.
const MIN_WITNESS: u64 = 64;
/// Zeros or `int3` at the edge of a page, over so many bytes, show that no code runs across it.
const FILL: usize = 32;

/// A copy of the pages around a frame's, which is the middle one.
pub(super) type CodeBuffer = [u8; ((2 * MARGIN + 1) * PAGE) as usize];

/// The code around an address, in a [`CodeBuffer`], and what it says.
pub(super) struct Excerpt {
    address: CodeAddress,
    /// The addresses that have been copied.
    copied: Range<u64>,
    /// Whether a function may begin before them.
    is_cut: bool,
    eh_frame: Option<&'static [u8]>,
    pub packed_rule: PackedRule,
}

/// Whether a function can return to an address that is in no binary's code.
///
/// Only `/proc` says which pages are executable. A word that points into data is told by what precedes it there.
pub(super) fn is_return_address(address: u64) -> bool {
    let page = page_of(address.wrapping_sub(1));
    if !is_readable(page) || bounds::top_of(page).is_some() {
        return false;
    }
    let follows_call = |start| {
        // SAFETY: these pages are readable, and stay if a frame returns there.
        let code = unsafe { system::bytes(start..page + PAGE) };
        Module::generated(ARCH, start, code, true).is_return_address(address)
    };
    follows_call(page)
        || call_may_straddle(address) && follows_call(page - PAGE)
        || registered::section(address - 1).is_some()
}

/// Whether the call before a return address could begin in the previous page.
fn call_may_straddle(address: u64) -> bool {
    const LONGEST_CALL: u64 = 7;
    cfg!(target_arch = "x86_64")
        && (1..LONGEST_CALL).contains(&(address % PAGE))
        && is_readable(address - LONGEST_CALL)
}

impl Excerpt {
    /// Reads as much code as the rule at an address needs. `None` if that address is not in code.
    pub fn read(address: CodeAddress, workspace: &mut Workspace<'_>) -> Option<Self> {
        let (at, page) = (address.address(), page_of(address.lookup_address()));
        let is_return = matches!(address, CodeAddress::Return(_));
        (!is_return || is_return_address(at)).then_some(())?;
        let mut excerpt = Self {
            address,
            copied: page..page,
            is_cut: true,
            eh_frame: registered::section(address.lookup_address()),
            packed_rule: PackedRule::NONE,
        };
        excerpt.copy(page, workspace.code).then_some(())?;
        if is_return
            && !excerpt.module(workspace.code).is_return_address(at)
            && call_may_straddle(at)
        {
            excerpt.copy(page - PAGE, workspace.code);
        }
        let is_full = excerpt.runs_off_the_end(workspace.code);
        loop {
            if excerpt.analyse(workspace) {
                return Some(excerpt);
            }
            if !excerpt.runs_off_the_end(workspace.code)
                || !excerpt.copy(excerpt.copied.end, workspace.code)
            {
                break;
            }
        }

        // No return was found, so the function's start is needed, or a quirk that looks far around.
        while is_full && excerpt.copy(excerpt.copied.start - PAGE, workspace.code) {}
        let start = excerpt.copied.start;
        if is_full
            || is_fill(excerpt.bytes(start..start + FILL as u64, workspace.code))
            || !is_readable(start - 1)
        {
            excerpt.is_cut = false;
            excerpt.analyse(workspace);
        }
        Some(excerpt)
    }

    /// The bytes that the packed rule depends on. Each walk hashes them, so they are the fewest that give it again.
    pub fn witness(&self, workspace: &mut Workspace<'_>) -> Range<u64> {
        let (at, copied) = (self.address.address(), &self.copied);
        let clip = |range: Range<u64>| range.start.max(copied.start)..range.end.min(copied.end);
        let around = |before, after| clip(at.saturating_sub(before)..at + after);
        if self.packed_rule.is_frame_pointer() || self.packed_rule.is_of_interpreter() {
            return around(MIN_WITNESS, MIN_WITNESS);
        }
        // A pc is met too seldom to repay the search.
        if let CodeAddress::Exact(_) = self.address {
            return copied.clone();
        }
        let function = self.module(workspace.code).function(at - 1).map(clip);
        let sizes = (0..).map(|doublings| MIN_WITNESS << doublings);
        let sizes = sizes.take_while(|&size| size < copied.end - copied.start);
        let ranges = sizes.flat_map(|size| [around(MIN_WITNESS, size), around(size, size)]);
        let is_enough = |range: &Range<u64>| {
            let part = self.part(range.clone(), workspace.code);
            range.end - range.start >= 8
                && workspace.stepper.packed_rule(&part, self.address) == self.packed_rule
        };
        // Registered CFI would give the rule from any bytes, so there the whole function stands for it.
        let ranges = ranges.filter(|_| function.is_none());
        let mut ranges = function.clone().into_iter().chain(ranges);
        ranges.find(is_enough).unwrap_or(copied.clone())
    }

    pub fn module<'a>(&self, code: &'a CodeBuffer) -> Module<'a> {
        self.part(self.copied.clone(), code)
    }

    /// Whether the code or its CFI gives a rule.
    fn analyse(&mut self, workspace: &mut Workspace<'_>) -> bool {
        self.packed_rule = workspace
            .stepper
            .packed_rule(&self.module(workspace.code), self.address);
        !self.packed_rule.is_frame_pointer()
    }

    fn part<'a>(&self, range: Range<u64>, code: &'a CodeBuffer) -> Module<'a> {
        let module = Module::generated(ARCH, range.start, self.bytes(range, code), self.is_cut);
        match self.eh_frame {
            Some(eh_frame) => module.with_eh_frame(eh_frame, None, self.address.lookup_address()),
            None => module,
        }
    }

    /// Where an address lies in the buffer, if it is within the margin.
    fn place(&self, address: u64) -> usize {
        address
            .wrapping_sub(page_of(self.address.lookup_address()))
            .wrapping_add(MARGIN * PAGE) as usize
    }

    pub fn bytes<'a>(&self, range: Range<u64>, code: &'a CodeBuffer) -> &'a [u8] {
        &code[self.place(range.start)..self.place(range.end)]
    }

    fn runs_off_the_end(&self, code: &CodeBuffer) -> bool {
        !is_fill(self.bytes(self.copied.end - FILL as u64..self.copied.end, code))
    }

    /// Adds a page at either end, if it is within the margin and readable.
    fn copy(&mut self, page: u64, code: &mut CodeBuffer) -> bool {
        let room = code
            .get_mut(self.place(page)..)
            .and_then(|rest| rest.get_mut(..PAGE as usize));
        let Some(room) = room.filter(|_| is_readable(page)) else {
            return false;
        };
        for (word, address) in room.as_chunks_mut().0.iter_mut().zip((page..).step_by(8)) {
            // SAFETY: the page is readable.
            *word = unsafe { system::read::<u64>(address) }.to_ne_bytes();
        }
        self.copied = self.copied.start.min(page)..self.copied.end.max(page + PAGE);
        true
    }
}

fn is_fill(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0 || byte == 0xcc)
}
