//! Unwinding one sample, from perf's snapshot or the BPF program's copy of the stack.

mod generated;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use unspool::{
    AddressSpace, CallChecker, CodeAddress, End, Frame, Memory, Method, Options, Registers,
    Snapshot, Trace, Unwinder, Verdict,
};
use unspool_elf::Binaries;
use unspool_perf::DetachedSample;

use super::bpf::{Control, StackCopy};
use super::budget::FailureBudget;
use super::chain::{GoPrograms, continuation};
use super::code::{JitCode, SampleContext};
use super::java::Jvms;
use super::prefetch::Prefetched;
use super::python::Pythons;

/// A record has 64 KiB, and this many frames leave room in it for the kernel's.
const MAX_DEPTH: usize = 7936;
/// The cache of JIT code for all processes: 96 MiB. When it is full it is emptied.
const MAX_CELLS: usize = 2048;
/// The unwinder's caches once it meets generated code. A Java stack needs rules with every register, of which the
/// default keeps 32, and each that is dropped must be analysed again.
const CACHE_FOR_CODE: usize = 16 << 20;
/// How far below a frame's sp the registers that its callee saved can lie.
const SAVED_REGISTERS: u64 = 256;

#[derive(Clone)]
pub struct Stack {
    pub frames: Vec<Frame>,
    pub end: End,
    pub end_address: u64,
}

impl Stack {
    fn set(&mut self, trace: Trace<'_>) {
        self.frames.clear();
        self.frames.extend_from_slice(trace.frames());
        (self.end, self.end_address) = (trace.end(), trace.end_address());
    }
}

/// What a walk starts from.
#[derive(Clone, Copy)]
struct Origin<'a> {
    registers: &'a Registers,
    snapshot: Snapshot<'a>,
    copy: Option<StackCopy<'a>>,
}

struct Walk {
    unwinder: Unwinder,
    calls: CallChecker,
    budget: FailureBudget,
    binaries: Binaries,
    stack: Stack,
}

pub struct Walker {
    walk: Walk,
    /// By pid, for the processes whose stacks have reached JIT code.
    code: HashMap<u32, JitCode>,
    prefetched: Arc<Prefetched>,
    go: GoPrograms,
    pub jvms: Jvms,
    pub pythons: Pythons,
    has_large_cache: bool,
    /// The stacks that are short because the BPF program had no time or room for a long copy.
    throttled: u64,
}

impl Walker {
    pub fn new(binaries: Binaries, prefetched: Arc<Prefetched>) -> Self {
        let walk = Walk {
            unwinder: Unwinder::with_options(Options::new().max_depth(MAX_DEPTH)),
            calls: CallChecker::new(),
            budget: FailureBudget::default(),
            binaries,
            stack: Stack {
                frames: Vec::new(),
                end: End::NoUserStack,
                end_address: 0,
            },
        };
        Self {
            walk,
            code: HashMap::new(),
            prefetched,
            go: GoPrograms::default(),
            jvms: Jvms::default(),
            pythons: Pythons::default(),
            has_large_cache: false,
            throttled: 0,
        }
    }

    pub fn note_mapping(&mut self, pid: u32) {
        self.jvms.note_mapping(pid);
        self.code.get_mut(&pid).map(JitCode::forget_space);
    }

    /// The process has run another program, or its id is another's now.
    pub fn forget(&mut self, pid: u32) {
        self.jvms.forget(pid);
        self.pythons.forget(pid);
        self.code.remove(&pid);
    }

    pub fn end_round(&mut self, drained: Instant) {
        self.jvms.end_round();
        self.code.retain(|_, code| {
            let has_run = code.has_run;
            code.end_round(drained);
            code.cell_count() != 0 || code.growth.is_steady() && has_run
        });
        if self.code.values().map(JitCode::cell_count).sum::<usize>() > MAX_CELLS {
            self.code.clear();
        }
    }

    /// Says so if more than a twentieth of this many stacks were cut by the BPF program's throttle.
    pub fn warning(&self, stacks: u64) -> Option<String> {
        (self.throttled > 20 + stacks / 20).then(|| {
            format!(
                "{} deep stacks were cut short so as not to slow the program",
                self.throttled
            )
        })
    }

    /// Gives the sample its user frames, if it has registers to start from.
    pub fn complete(
        &mut self,
        sample: &mut DetachedSample,
        copy: Option<StackCopy<'_>>,
        control: Option<&Control>,
        drained: Instant,
    ) {
        let (Some(registers), Some(snapshot)) = (sample.registers(), sample.snapshot()) else {
            return;
        };
        let mut registers = registers.clone();
        if let Some(copy) = copy {
            if copy.has_no_stack() {
                let leaf = Frame::new(CodeAddress::Exact(registers.pc()), Method::Sampled);
                return sample.set_user_frames(&[leaf], End::NoUserStack, 0);
            }
            copy.add_vector_length(&mut registers);
            copy.undo_uprobes(&mut registers);
            self.walk.undo_breakpoint(&mut registers, copy, sample);
        }
        let origin = Origin {
            registers: &registers,
            snapshot: copy.map_or(snapshot, |copy| copy.snapshot()),
            copy,
        };
        let pid = sample.pid().cast_unsigned();
        let at = SampleContext {
            space: sample.address_space(),
            arch: registers.arch(),
            tid: sample.tid().cast_unsigned(),
            pid,
            drained,
            prefetched: &self.prefetched,
        };
        let has_met_code = self.code.contains_key(&pid) || at.space.has_code() || {
            self.walk.run(at.space, origin);
            self.walk.may_have_met_generated_code(at.space)
        };
        if has_met_code {
            if !std::mem::replace(&mut self.has_large_cache, true) {
                let options = Options::new().max_depth(MAX_DEPTH);
                self.walk.unwinder = Unwinder::with_options(options.cache_size(CACHE_FOR_CODE));
            }
            let (walk, memory) = (
                &mut self.walk,
                copy.as_ref().map_or(&snapshot as &dyn Memory, |copy| copy),
            );
            match (self.jvms).unwind(
                sample,
                (&registers, memory),
                &mut walk.unwinder,
                &walk.binaries,
            ) {
                Some(trace) => walk.stack.set(trace),
                None => walk.run_with_code(self.code.entry(pid).or_default(), origin, at, control),
            }
        }

        let stack = &mut self.walk.stack;
        if let (Some(control), Some(copy)) = (control, copy) {
            control.learn(
                copy,
                Trace::new(&stack.frames, stack.end, stack.end_address),
            );
            self.throttled += u64::from(copy.is_throttled() && stack.end == End::SnapshotExhausted);
        }
        // A return probe's trampoline is at the very start of its mapping. The kernel's chain has the true address.
        let is_probed = stack.end == End::Unmapped && at.space.lookup(stack.end_address).is_some();
        if is_probed || matches!(stack.end, End::SnapshotExhausted | End::StackSwitch) {
            let is_code = |frame: &&Frame| at.space.lookup(frame.lookup_address()).is_some();
            let rest = continuation(&stack.frames, sample.user_frames());
            // With a copy, the walk itself crosses Go's switches, so a caller that fails the call check is stale. At a
            // function which switches stacks, the checker reports such a caller as `Signal`.
            let is_stale = stack.end == End::StackSwitch
                && copy.is_some()
                && rest
                    .first()
                    .zip(stack.frames.last())
                    .is_some_and(|(caller, callee)| {
                        let call = self.walk.calls.check(at.space, caller, callee);
                        matches!(call.verdict(), Verdict::Mismatch | Verdict::Signal)
                    });
            if !is_stale {
                let callees = stack.frames.last().into_iter().chain(rest);
                let live = callees
                    .take_while(|it| !self.go.is_in_mcall(it, at.space, &self.walk.binaries))
                    .count();
                stack
                    .frames
                    .extend(rest.iter().take(live).take_while(is_code));
            }
        }
        sample.set_user_frames(&stack.frames, stack.end, stack.end_address);
        self.pythons
            .complete(sample, copy, control, &self.walk.binaries);
    }
}

impl Walk {
    /// The fast walk, and the plain one where that needs more than the snapshot or may have been misled by it.
    fn run(&mut self, space: &AddressSpace, origin: Origin<'_>) {
        let load = |handle: &_, part| self.binaries.load(handle, part);
        self.stack.set(self.unwinder.unwind_loading(
            space,
            origin.registers,
            origin.snapshot,
            load,
        ));
        if let Some(copy) = origin.copy
            && (copy.has_more() && self.stack.end != End::Root
                || copy.has_probed_returns()
                || may_have_read_hole(&self.stack, copy))
        {
            self.stack.set(
                self.unwinder
                    .unwind_memory(space, origin.registers, &copy, load),
            );
        }
    }

    /// Moves the pc back to a uprobe's breakpoint, if the kernel has yet to do that and a caller is found from there.
    fn undo_breakpoint(
        &mut self,
        registers: &mut Registers,
        copy: StackCopy<'_>,
        sample: &DetachedSample,
    ) {
        let space = sample.address_space();
        if let Some(before) = copy.before_breakpoint(registers, space, &self.binaries)
            && sample
                .as_sample()
                .is_some_and(|it| !it.kernel_frames().is_empty())
        {
            let origin = Origin {
                registers: &before,
                snapshot: copy.snapshot(),
                copy: Some(copy),
            };
            self.run(space, origin);
            if self.stack.frames.len() > 1 {
                *registers = before;
            }
        }
    }
}

/// A hole is a page that was never touched, and no true rule reads that. But it may also be swapped out, or
/// be moving to another NUMA node, and then a zero in it would pass for the end of the chain.
fn may_have_read_hole(stack: &Stack, copy: StackCopy<'_>) -> bool {
    let mut sps = stack.frames.iter().filter_map(Frame::stack_pointer);
    copy.has_holes()
        && (copy.has_hole_in(sps.clone().next_back().unwrap_or(0)..u64::MAX)
            || sps.any(|sp| {
                copy.has_hole_in(sp.saturating_sub(SAVED_REGISTERS)..sp) && is_caller(stack, sp)
            }))
}

/// Below the sampled frame there is only the red zone.
fn is_caller(stack: &Stack, sp: u64) -> bool {
    stack.frames[0].stack_pointer() != Some(sp)
}
