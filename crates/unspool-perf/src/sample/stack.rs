//! A sample's frames, as the kernel recorded them and a walk completes them.

use std::ops::Range;

use unspool::{CodeAddress, End, Frame, Method, Registers, Snapshot, Trace};

use crate::wire::Mode;
use crate::wire::sample::{Fields, context};

/// A sample, with its frames so far and all that a walk needs to add the rest.
#[derive(Clone, Debug)]
pub(crate) struct Stack {
    pub fields: Fields,
    pub frames: Vec<Frame>,
    pub kernel_depth: usize,
    pub end: End,
    pub end_address: u64,
    pub registers: Option<Registers>,
    /// The bytes of the record that the walk may read.
    pub snapshot: Range<usize>,
    pub is_before_exec: bool,
    /// The length of the sleep that it stands for, or 0.
    pub slept: u64,
    /// That of its thread. Samples with no thread id could be any thread's, and have none.
    pub stack_id: Option<u64>,
}

impl Stack {
    pub fn new() -> Self {
        Self {
            fields: Fields::default(),
            frames: Vec::new(),
            kernel_depth: 0,
            end: End::NoUserStack,
            end_address: 0,
            registers: None,
            snapshot: 0..0,
            is_before_exec: false,
            slept: 0,
            stack_id: None,
        }
    }

    #[inline]
    pub fn snapshot<'a>(&self, record: &'a [u8]) -> Option<Snapshot<'a>> {
        let sp = self.registers.as_ref()?.sp();
        Some(Snapshot::new(sp, &record[self.snapshot.clone()]))
    }

    pub fn has_user_frames(&self) -> bool {
        self.frames.len() > self.kernel_depth
    }

    /// Adds the frames of a chain that starts in the given mode.
    pub fn add_chain(&mut self, chain: impl Iterator<Item = u64>, mut mode: Mode) {
        let mut is_first = true;
        for word in chain {
            if word == context::USER_DEFERRED {
                break;
            }
            if word >= context::LOWEST {
                mode = if word == context::USER {
                    Mode::User
                } else {
                    Mode::Kernel
                };
                is_first = true;
                continue;
            }
            let address = if is_first {
                CodeAddress::Exact(word)
            } else {
                CodeAddress::Return(word)
            };
            self.push(Frame::new(address, Method::Recorded), mode);
            is_first = false;
        }
    }

    /// `--call-graph lbr` records each call that has not returned, the latest first.
    pub fn add_calls(&mut self, branches: impl Iterator<Item = u64> + Clone) {
        let Some(callee) = branches.clone().nth(1) else {
            return;
        };
        self.frames.truncate(self.kernel_depth + 1);
        let leaf = (!self.has_user_frames()).then_some(callee);
        let calls = leaf.into_iter().chain(branches.step_by(3));
        self.frames
            .extend(calls.map(|address| Frame::new(CodeAddress::Exact(address), Method::Recorded)));
    }

    fn push(&mut self, frame: Frame, mode: Mode) {
        if mode != Mode::User && !self.has_user_frames() {
            self.kernel_depth += 1;
        }
        self.frames.push(frame);
    }

    pub fn push_sampled(&mut self, address: Option<u64>, mode: Mode) {
        if let Some(address) = address {
            self.push(
                Frame::new(CodeAddress::Exact(address), Method::Sampled),
                mode,
            );
        }
    }

    pub fn set_user_frames(&mut self, trace: Trace<'_>) {
        self.frames.truncate(self.kernel_depth);
        self.frames.extend_from_slice(trace.frames());
        (self.end, self.end_address) = (trace.end(), trace.end_address());
    }
}
