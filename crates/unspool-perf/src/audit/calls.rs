//! The calls of a sample, checked against the machine code.

use std::fmt;
use std::hash::Hash;

use foldhash::HashMap;
use unspool::{
    AddressSpace, Call, CallChecker, CodeAddress, Frame, Function, Method, Module, ModuleHandle,
    Part, Role, Verdict,
};
use unspool_elf::ElfFile;
use unspool_elf::internal::with_sigbus_unblocked;

use crate::{Location, Region, Sample};

/// The most results that are remembered. Past it half of them go: were all to go, a recording
/// with a few more distinct calls than this would find none of them remembered.
const MAX_REMEMBERED: usize = 1 << 17;

/// How the names of the kernel's entries for interrupts and exceptions begin.
const INTERRUPT_ENTRIES: [&[u8]; 7] = [
    b"asm_",
    b"el1h_64_",
    b"el1t_64_",
    b"__irq_svc",
    b"__dabt_svc",
    b"handle_exception",
    b"ret_from_exception",
];

/// Checks the calls in samples with a [`CallChecker`], loading what it needs and remembering what it said.
#[derive(Default)]
pub struct SampleChecker {
    checker: CallChecker,
    /// By caller and callee.
    remembered: HashMap<[Place; 2], Call>,
    /// By caller alone. Such a call fits any callee, and one site can have thousands.
    indirect: HashMap<Place, Call>,
    kernel: Option<(ModuleHandle, AddressSpace)>,
}

/// A frame of a call chain in which tail calls are shown.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ChainFrame<'a> {
    /// The frame. That of a tail caller has the address of its function's start.
    pub frame: Frame,
    /// What lies at its lookup address.
    pub location: Location<'a>,
    /// Its index among the sample's frames. A tail caller has that of the frame that called it.
    pub depth: usize,
    /// Whether it is not on the stack, as a tail call has left it.
    pub is_tail_caller: bool,
}

/// All that a verdict depends on, of one of its two frames.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Place {
    module: Option<(u64, u64)>,
    address: CodeAddress,
    method: Method,
}

impl Place {
    fn of(space: &AddressSpace, frame: &Frame) -> Self {
        let address = frame.lookup_address();
        let module = space
            .lookup(address)
            .and_then(|at| Some((at.module()?.id(), at.file_offset_of(address))));
        Self {
            module,
            address: frame.code_address(),
            method: frame.method(),
        }
    }
}

impl SampleChecker {
    /// A checker of user frames.
    pub fn new() -> Self {
        Self::default()
    }

    /// Checks kernel frames too, given [`Kernel::kcore`](crate::Kernel::kcore) and the runtime
    /// address and name of each of the kernel's functions.
    pub fn set_kernel<'a>(
        &mut self,
        kcore: &ElfFile,
        functions: impl Iterator<Item = (u64, &'a [u8])>,
    ) {
        let Some(arch) = kcore.arch() else { return };
        let mut starts: Vec<_> = functions
            .map(|(address, name)| (address, role(name)))
            .collect();
        starts.sort_by_key(|&(address, role)| (address, role == Role::Ordinary));
        starts.dedup_by_key(|&mut (address, _)| address);
        let functions = starts
            .windows(2)
            .map(|pair| Function::new(pair[0].0, pair[1].0 - pair[0].0).with_role(pair[0].1));
        let handle = ModuleHandle::new();
        handle.fill(Part::Main, kcore.module());
        handle.fill(
            Part::Debug,
            Some(Module::builder(arch).functions(functions).build()),
        );
        self.kernel = Some((handle, AddressSpace::new()));
    }

    /// A sample's frames, and between them each function that a direct call entered and that went on
    /// to the next frame's function by a tail call.
    pub fn with_tail_callers<'a>(
        &mut self,
        sample: &Sample<'a>,
    ) -> impl Iterator<Item = ChainFrame<'a>> {
        let frames = sample.locations().enumerate();
        frames.flat_map(move |(depth, (frame, location))| {
            let start = self
                .check(sample, depth)
                .and_then(|call| call.tail_caller());
            let left = start.map(|start| ChainFrame {
                frame: Frame::new(CodeAddress::Exact(start), Method::Code),
                location: sample.locate(start),
                depth,
                is_tail_caller: true,
            });
            left.into_iter().chain([ChainFrame {
                frame,
                location,
                depth,
                is_tail_caller: false,
            }])
        })
    }

    /// Checks the call that frame `depth` of a sample made to the frame before it.
    ///
    /// `None` for the sampled frame, where the user's frames meet the kernel's, and in a kernel
    /// whose code was not given. The innermost of some interpreted frames stands for the native frame that runs them.
    pub fn check(&mut self, sample: &Sample<'_>, depth: usize) -> Option<Call> {
        with_sigbus_unblocked(|| self.check_call(sample, depth))
    }

    fn check_call(&mut self, sample: &Sample<'_>, depth: usize) -> Option<Call> {
        let is_native = |frame: &&Frame| frame.method() != Method::Interpreted;
        let (callee, caller) = (
            sample
                .frames()
                .get(depth.checked_sub(1)?)
                .filter(is_native)?,
            sample.frames().get(depth..)?.iter().find(is_native)?,
        );
        let space = match depth.cmp(&sample.kernel_frames().len()) {
            std::cmp::Ordering::Equal => return None,
            std::cmp::Ordering::Greater => sample.address_space(),
            std::cmp::Ordering::Less => {
                let ((handle, space), kcore) = (self.kernel.as_mut()?, sample.kernel().kcore()?);
                [caller, callee]
                    .iter()
                    .for_each(|frame| map_kcore(space, handle, kcore, frame.lookup_address()));
                space
            }
        };
        let from = Place::of(space, caller);
        if let Some(&call) = self.indirect.get(&from) {
            return Some(call);
        }
        let key = [from, Place::of(space, callee)];
        if let Some(&call) = self.remembered.get(&key) {
            return Some(call);
        }
        for frame in [caller, callee] {
            if let Region::Binary(binary) = sample.locate(frame.lookup_address()).region() {
                binary.load(Part::Main);
                binary.load(Part::Debug);
            }
        }
        let mut call = self.checker.check(space, caller, callee);
        // A chain that was injected holds each return address minus one.
        let is_recorded =
            caller.method() == Method::Recorded && depth > sample.kernel_frames().len();
        if is_recorded && call.verdict() == Verdict::Mismatch {
            let restore = |frame: &Frame| match frame.code_address() {
                CodeAddress::Return(address) => {
                    Frame::new(CodeAddress::Return(address.wrapping_add(1)), frame.method())
                }
                _ => *frame,
            };
            let restored = self
                .checker
                .check(space, &restore(caller), &restore(callee));
            call = if restored.verdict() == Verdict::Mismatch {
                call
            } else {
                restored
            };
        }
        match (call.verdict(), call.target()) {
            (Verdict::Indirect, None) => remember(&mut self.indirect, from, call),
            _ => remember(&mut self.remembered, key, call),
        }
        Some(call)
    }
}

impl fmt::Debug for SampleChecker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SampleChecker")
            .field("remembered", &self.remembered.len())
            .finish_non_exhaustive()
    }
}

fn remember<K: Eq + Hash>(calls: &mut HashMap<K, Call>, key: K, call: Call) {
    if calls.len() >= MAX_REMEMBERED {
        let mut keeps = false;
        calls.retain(|_, _| {
            keeps = !keeps;
            keeps
        });
    }
    calls.insert(key, call);
}

fn role(name: &[u8]) -> Role {
    if INTERRUPT_ENTRIES
        .iter()
        .any(|start| name.starts_with(start))
    {
        Role::StackSwitch
    } else if name
        .split(|&byte| byte == b'.')
        .skip(1)
        .any(|part| part == b"cold")
    {
        Role::Fragment
    } else {
        Role::Ordinary
    }
}

/// Maps kcore from an address to the end of its segment.
fn map_kcore(space: &mut AddressSpace, handle: &ModuleHandle, kcore: &ElfFile, address: u64) {
    let code = kcore.bytes_at(address);
    if space.lookup(address).is_none() && !code.is_empty() {
        let file_offset = code.as_ptr().addr() - kcore.data().as_ptr().addr();
        space.map(
            address..address.saturating_add(code.len() as u64),
            file_offset as u64,
            handle.clone(),
        );
    }
}
