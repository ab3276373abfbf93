//! Checks a caller and its callee against the machine code.

use alloc::collections::BTreeMap;
use core::fmt;

use crate::module::Site;
use crate::quirks;
use crate::rule::{EnteredBy, ShortRule};
use crate::sources::Scratch;
use crate::sources::code::ir::{Flow, Instruction, Position};
use crate::sources::code::{Program, Reach, Route, Worklist, reach};
use crate::support::storage::Storage;
use crate::{AddressSpace, CodeAddress, End, Frame, Method, Options, Part, Role};

/// The most searches remembered. Past it, the checker starts afresh.
const MAX_SEARCHES: usize = 1 << 16;
/// The most jump targets in one search.
const MAX_JUMPS: usize = 8 << 10;

crate::support::named_enum! {
    /// What the code says of the step from a caller to its callee.
    #[derive(PartialOrd, Ord)]
    Verdict {
        /// A direct call leads to the callee.
        Direct = "direct",
        /// There is a call through a register or memory, which may lead anywhere.
        Indirect = "indirect",
        /// There is a call to a PLT stub, which the loader points at its function.
        Plt = "plt",
        /// A direct call leads to a function that jumps to the callee: a tail call, or its cold part.
        Tail = "tail",
        /// A signal or an interrupt lies between the two, so there is no call.
        Signal = "signal",
        /// The code cannot be read, or a jump on the way cannot be followed.
        Unknown = "unknown",
        /// No call precedes the return address, or the call cannot have led to the callee.
        Mismatch = "mismatch",
    }
}

/// The result of checking one caller and callee. Its addresses are runtime addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    verdict: Verdict,
    site: Option<u64>,
    target: Option<u64>,
    left: bool,
}

impl Call {
    const fn without_site(verdict: Verdict) -> Self {
        Self {
            verdict,
            site: None,
            target: None,
            left: false,
        }
    }

    /// What the code says.
    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    /// The call instruction, if there is one.
    pub fn site(&self) -> Option<u64> {
        self.site
    }

    /// Where the call goes, if it is direct.
    pub fn target(&self) -> Option<u64> {
        self.target
    }

    /// The start of the function that the call entered and a tail call left, and that is therefore
    /// missing from the stack.
    pub fn tail_caller(&self) -> Option<u64> {
        self.target.filter(|_| self.left)
    }
}

/// Checks the calls of a stack against the machine code: a call must precede each return address,
/// and a direct call must lead to the callee.
///
/// It reads the parts of each module that have been filled, and does best with [`Part::Debug`].
/// Unlike a walk, it allocates. For kernel frames, map a module that holds the kernel's code, and
/// give its interrupt entries [`Role::StackSwitch`].
///
/// ```
/// use unspool::{AddressSpace, Arch, Bytes, CallChecker, CodeAddress, Frame, Method, Module, Verdict};
///
/// // call +1; ret; ret
/// let code = Bytes::new([0xe8, 1, 0, 0, 0, 0xc3, 0xc3]);
/// let mut space = AddressSpace::new();
/// space.map(0x1000..0x2000, 0, Module::builder(Arch::X86_64).code(0, code).build().into());
///
/// let callee = Frame::new(CodeAddress::Exact(0x1006), Method::Sampled);
/// let caller = Frame::new(CodeAddress::Return(0x1005), Method::Recorded);
/// let call = CallChecker::new().check(&space, &caller, &callee);
/// assert_eq!((call.verdict(), call.site()), (Verdict::Direct, Some(0x1000)));
/// ```
pub struct CallChecker {
    scratch: Scratch,
    worklist: Worklist,
    searches: BTreeMap<Search, Reach>,
}

/// A module, whether it had its debug part, a call's target, and the start of the callee if that is in the module.
type Search = (u64, bool, Position, Option<u64>);

/// The code that a frame is in.
struct FrameCode<'a> {
    program: Program<'a>,
    module: u64,
    has_debug: bool,
    address: CodeAddress,
    /// What to add to a module address to get a runtime address.
    bias: u64,
}

impl<'a> FrameCode<'a> {
    fn of(space: &'a AddressSpace, frame: &Frame) -> Option<Self> {
        let site = Site::of_frame(space, frame.code_address())?;
        let (main, debug) = (
            site.handle?.get(Part::Main)??,
            site.handle?.get(Part::Debug).flatten(),
        );
        let image = main.with_debug(debug);
        let code = Self {
            program: Program::new(image)?,
            // Each segment of a file may have a handle of its own.
            module: site.main.id,
            has_debug: debug.is_some(),
            address: site.address,
            bias: frame.address().wrapping_sub(site.address.address()),
        };
        let address = site.address.lookup_address();
        (!image.code(address).is_empty() && !image.is_blank(address, 6)).then_some(code)
    }

    /// By its symbol or, as in a stripped Go program, by the end that its table gives.
    fn role(&self, tables: &mut Scratch) -> Option<Role> {
        let image = self.program.image;
        let function = image.function(self.address.lookup_address());
        if let Some(function) = function.filter(|function| function.role != Role::Ordinary) {
            return Some(function.role);
        }
        let row = image.row::<ShortRule>(tables, self.address)?;
        // A goroutine returns to the second instruction of `goexit`.
        let offset = self.address.address().wrapping_sub(row.function.start);
        match row.rule {
            Err(End::Root) if offset <= 4 => Some(Role::Root),
            Err(End::StackSwitch) => Some(Role::StackSwitch),
            _ => None,
        }
    }

    /// The call before this return address. A frame does not say which instruction set it is in.
    fn call(&self, instruction: &mut Instruction) -> Option<Position> {
        let (program, address) = (self.program, self.address.address());
        let mut likely = 0;
        (program.isa.modes_at)(program.image, address, &mut |mode| likely = mode);
        let state_bits = program.facts.state_bits as u32;
        let modes = [likely & state_bits, !likely & state_bits];
        modes
            .into_iter()
            .find_map(|mode| program.call_before(Position { address, mode }, instruction))
    }

    fn is_entered_by(&self, way: EnteredBy, tables: &mut Scratch) -> bool {
        let row = self.program.image.row::<ShortRule>(tables, self.address);
        row.is_some_and(|row| row.rule.is_ok_and(|rule| rule.entered_by == way))
    }

    fn is_signal_trampoline(&self, tables: &mut Scratch) -> bool {
        self.is_entered_by(EnteredBy::Signal, tables)
            || quirks::signal_trampoline(self.program.image, self.address).is_some()
    }
}

impl CallChecker {
    /// A checker that knows nothing yet. Keep it, as it remembers where each call leads.
    pub fn new() -> Self {
        Self {
            scratch: Scratch::new(&Options::new()),
            worklist: Worklist::new(&mut Storage::Heap, MAX_JUMPS),
            searches: BTreeMap::new(),
        }
    }

    /// Checks two neighbouring frames of a stack.
    pub fn check(&mut self, space: &AddressSpace, caller: &Frame, callee: &Frame) -> Call {
        if caller.method() == Method::Signal {
            return Call::without_site(Verdict::Signal);
        }
        let Some(from) = FrameCode::of(space, caller) else {
            // The kernel's own trampolines lie in pages that no file holds.
            let is_exact = caller.code_address().is_exact();
            return Call::without_site(if is_exact {
                Verdict::Signal
            } else {
                Verdict::Unknown
            });
        };
        let to = FrameCode::of(space, callee);
        let mut instruction = Instruction::new();
        let site = if from.address.is_exact() {
            None
        } else {
            from.call(&mut instruction)
        };
        let mut call = match site {
            Some(site) => self.check_call(
                &from,
                site,
                instruction.flow,
                to.as_ref(),
                space.lookup(callee.lookup_address()).is_some(),
            ),
            None if from.is_signal_trampoline(&mut self.scratch) => {
                Call::without_site(Verdict::Signal)
            }
            // A fiber's first frame is made by hand.
            None if from.address.is_exact()
                || matches!(
                    from.role(&mut self.scratch),
                    Some(Role::Root | Role::StackSwitch)
                ) =>
            {
                Call::without_site(Verdict::Unknown)
            }
            None => Call::without_site(Verdict::Mismatch),
        };
        if call.verdict == Verdict::Mismatch
            && caller.method() == Method::Recorded
            && to
                .as_ref()
                .is_some_and(|to| to.role(&mut self.scratch) == Some(Role::StackSwitch))
        {
            call = Call::without_site(Verdict::Signal);
        }
        // At the end of `longjmp`, the CFI gives the frame that called `setjmp`.
        if call.verdict == Verdict::Mismatch
            && to.is_some_and(|to| to.is_entered_by(EnteredBy::StackSwitch, &mut self.scratch))
        {
            call.verdict = Verdict::Unknown;
        }
        call
    }

    fn check_call(
        &mut self,
        from: &FrameCode<'_>,
        site: Position,
        flow: Flow,
        to: Option<&FrameCode<'_>>,
        is_mapped: bool,
    ) -> Call {
        let runtime = |position: Position| Some(position.address.wrapping_add(from.bias));
        let mut call = Call {
            site: runtime(site),
            ..Call::without_site(Verdict::Indirect)
        };
        let Flow::Call(target) = flow else {
            return call;
        };
        call.target = runtime(target);
        let inside = to
            .filter(|to| to.module == from.module)
            .map(|to| to.address.lookup_address());
        // Most calls need no more. One FDE covers all of a PLT, but a stub that is running is a callee too.
        if inside
            .zip(from.program.bounds(target.address))
            .is_some_and(|(address, bounds)| bounds.contains(&address))
        {
            call.verdict = Verdict::Direct;
            return call;
        }
        if self.searches.len() >= MAX_SEARCHES {
            self.searches.clear();
        }
        let (program, scratch) = (from.program, &mut self.scratch);
        let is_stub =
            reach::stub_end(program, target).is_some() || program.image.is_in_stub(target.address);
        // A table has one entry for all stubs, so they are told apart by their addresses.
        let callee = inside.map(|address| {
            let extent = program.image.extent(address);
            extent
                .filter(|it| !is_stub && !program.image.has_stubs(it))
                .map_or(address, |it| it.start)
        });
        let reach = *self
            .searches
            .entry((from.module, from.has_debug, target, callee))
            .or_insert_with(|| reach::reach(program, scratch, &mut self.worklist, target, callee));
        call.left = reach.found == Some(Route::TailCall);
        call.verdict = match reach.found {
            Some(Route::Call) => Verdict::Direct,
            _ if is_stub => Verdict::Plt,
            Some(_) => Verdict::Tail,
            None if program.is_retpoline(target.address) => Verdict::Indirect,
            None if reach.imports && inside.is_none() && to.is_some() => {
                call.left = true;
                Verdict::Tail
            }
            None if reach.imports || reach.open => Verdict::Unknown,
            // Only a table or an exception leads to some cold parts.
            None if inside.is_some_and(|address| {
                reach::is_cold_part(scratch, program.image, address)
                    || reach.has_switch && reach::may_be_cold_part(program, scratch, address)
            }) =>
            {
                Verdict::Unknown
            }
            // The callee's own code may be what is missing.
            None if to.is_none() && !is_mapped => Verdict::Unknown,
            None => Verdict::Mismatch,
        };
        call
    }
}

impl Default for CallChecker {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for CallChecker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallChecker").finish_non_exhaustive()
    }
}
