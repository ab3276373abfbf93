//! A walk of this thread's stack. It first tries cached rules alone, on the caller's stack. If those are not enough, it
//! starts again with tools, on a stack of its own.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::NonNull;

use unspool::in_place::{Host, Module, Position, Process, Shortcut};
use unspool::{CodeAddress, End, Frame, Memory, Registers, Trace};

use super::answers::{Question, Verified, binary_at, learn};
use super::generated::{self, Excerpt};
use super::machine::{self, Saved};
use super::scratch::{self, Lease, Tools};
use super::stack::Window;
use super::system::is_readable;
use super::{Context, loader};

/// Where a walk starts.
#[derive(Clone, Copy)]
pub(super) enum Start<'a> {
    /// In a caller of the function that walks.
    Here(&'a Saved),
    /// The same, at a return address.
    Caller(&'a Saved),
    Interrupted(&'a Context),
}

impl Start<'_> {
    #[inline(always)]
    fn position(self) -> Position {
        match self {
            Self::Here(saved) => saved.position(),
            Self::Caller(saved) => saved.position_at_return(),
            Self::Interrupted(context) => context.position(),
        }
    }

    fn registers(self) -> Option<Registers> {
        let mut registers = match self {
            Self::Here(saved) | Self::Caller(saved) => saved.registers(),
            Self::Interrupted(context) => context.registers()?,
        };
        registers.set_pointer_auth_mask(!machine::address_bits());
        Some(registers)
    }
}

/// What is kept of a frame.
trait Item: Copy {
    fn of(frame: Frame) -> Self;
}

impl Item for Frame {
    #[inline(always)]
    fn of(frame: Frame) -> Self {
        frame
    }
}

impl Item for usize {
    #[inline(always)]
    fn of(frame: Frame) -> Self {
        frame.address() as usize
    }
}

/// The free part of a buffer.
#[derive(Clone, Copy)]
struct Output<T> {
    next: NonNull<T>,
    end: NonNull<T>,
}

impl<T: Item> Output<T> {
    /// # Safety
    ///
    /// There is room for `count` items from `first`, for as long as this is used.
    #[inline(always)]
    unsafe fn new(first: NonNull<T>, count: usize) -> Self {
        // SAFETY: the caller's promise.
        let end = unsafe { first.add(count) };
        Self { next: first, end }
    }

    #[inline(always)]
    fn add(&mut self, frame: Frame) -> bool {
        let has_room = self.next != self.end;
        if has_room {
            // SAFETY: the promise made to `new`.
            unsafe {
                self.next.write(T::of(frame));
                self.next = self.next.add(1);
            }
        }
        has_room
    }

    #[inline(always)]
    fn count_from(&self, first: NonNull<T>) -> usize {
        (self.next.addr().get() - first.addr().get()) / size_of::<T>()
    }
}

/// The body of [`backtrace`](super::backtrace), for a caller that has these registers.
///
/// # Safety
///
/// As for that.
pub(super) unsafe extern "C-unwind" fn addresses(
    buffer: *mut usize,
    size: c_int,
    caller: &Saved,
) -> c_int {
    let Some(buffer) = NonNull::new(buffer).filter(|_| size > 0) else {
        return 0;
    };
    // SAFETY: the caller's promise.
    let mut first = unsafe { Output::new(buffer, size as usize) };
    first.add(caller.position_at_return().frame());
    let mut output = first;
    if walk_by_cache(Start::Caller(caller), &mut output).is_none() {
        scratch::borrow(|lease| {
            output = first;
            walk_with_tools(lease, Start::Caller(caller), &mut output)
        });
    }
    output.count_from(buffer) as c_int
}

/// The frames from the start outwards, in the lease's memory.
///
/// # Safety
///
/// The trace is not used after the lease has ended.
#[inline(never)]
pub(super) unsafe fn trace<'a>(lease: Lease, start: Start<'_>, max_frames: usize) -> Trace<'a> {
    loop {
        let room = lease.frames();
        // SAFETY: the room is the lease's.
        let mut first = unsafe { Output::<Frame>::new(room.cast(), room.len().min(max_frames)) };
        if !first.add(start.position().frame()) {
            return Trace::new(&[], End::DepthLimit, 0);
        }
        let mut output = first;
        // An interrupted pc is seldom in the cache, and a handler may have very little stack.
        let by_cache = match start {
            Start::Interrupted(_) => None,
            _ => walk_by_cache(start, &mut output),
        };
        let (end, address) = by_cache.unwrap_or_else(|| {
            output = first;
            walk_with_tools(lease, start, &mut output)
        });
        if end != End::DepthLimit || max_frames <= room.len() || !lease.deepen() {
            // SAFETY: so many have been written, and the caller's promise.
            let frames = unsafe {
                std::slice::from_raw_parts(room.cast().as_ptr(), output.count_from(room.cast()))
            };
            return Trace::new(frames, end, address);
        }
    }
}

/// The start of the function that holds an address.
#[inline(never)]
pub(super) fn function_start(address: u64) -> Option<u64> {
    let question = Question::Function(address);
    let mut start = Reader::new(Window::NONE, None).search(question, false);
    if start.is_none() {
        scratch::borrow(|lease| {
            lease.with_tools(&mut |mut tools| start = learn(question, &mut tools))
        });
    }
    start.filter(|&start| start != 0)
}

/// Adds the callers, and gives the end with the address that it concerns. `None` if cached rules do not lead there.
#[inline(never)]
fn walk_by_cache<T: Item>(start: Start<'_>, output: &mut Output<T>) -> Option<(End, u64)> {
    let mut position = start.position();
    let end = follow(
        &mut Reader::new(Window::here(), None),
        &mut position,
        output,
    )?;
    Some((end, position.frame().address()))
}

#[inline(never)]
fn follow<T: Item>(
    reader: &mut Reader<'_, '_>,
    position: &mut Position,
    output: &mut Output<T>,
) -> Option<End> {
    // A copy can be kept in registers.
    let mut free = *output;
    let end = position.follow(reader, |frame| free.add(frame));
    *output = free;
    end
}

/// The same by any means.
#[cold]
#[inline(never)]
fn walk_with_tools<T: Item>(lease: Lease, start: Start<'_>, output: &mut Output<T>) -> (End, u64) {
    let (mut ending, stack) = ((End::NoUserStack, 0), Window::here());
    lease.with_tools(&mut |mut tools| {
        let (mut reader, empty) = (Reader::new(stack, Some(&mut tools)), *output);
        // So many callers are found by full steps, which track every register.
        let mut careful = 0;
        while let Some(mut registers) = start.registers() {
            let (mut position, mut is_partial) = (start.position(), false);
            *output = empty;
            ending = loop {
                let count = output.count_from(empty.next);
                if count >= careful {
                    let end = follow(&mut reader, &mut position, output);
                    if let Some(end) = end {
                        break (end, position.frame().address());
                    }
                    is_partial |= output.count_from(empty.next) > count;
                }
                let last = position.frame().address();
                match reader.full_step(&mut position, &mut registers, is_partial) {
                    Ok(()) if output.add(position.frame()) => {}
                    Ok(()) => break (End::DepthLimit, last),
                    Err(ending) => break ending,
                }
            };
            if ending.0 != End::RegisterMissing || !is_partial {
                break;
            }
            careful = if careful == 0 {
                output.count_from(empty.next) + 1
            } else {
                usize::MAX
            };
        }
    });
    ending
}

/// The stack and the rules, as one walk sees them.
pub(super) struct Reader<'a, 't> {
    pub stack: Window,
    pub verified: Verified,
    /// Without them, only cached answers are at hand.
    pub tools: Option<&'a mut Tools<'t>>,
}

impl<'a, 't> Reader<'a, 't> {
    #[inline(always)]
    fn new(stack: Window, tools: Option<&'a mut Tools<'t>>) -> Self {
        Self {
            stack,
            verified: Verified::new(),
            tools,
        }
    }

    #[cold]
    #[inline(never)]
    fn search(&mut self, question: Question, is_sure: bool) -> Option<u64> {
        match self.verified.cached(question, is_sure) {
            None => learn(question, self.tools.as_mut()?),
            cached => cached,
        }
    }

    #[cold]
    #[inline(never)]
    fn search_caller(&mut self, address: u64, callee: Shortcut, is_sure: bool) -> Option<Shortcut> {
        let first = Shortcut::from_bits(self.search(Question::Caller(address, callee), is_sure)?);
        if first.admits(callee) {
            return Some(first);
        }
        let other = self.search(Question::OtherCaller(address, callee), is_sure)?;
        Some(Shortcut::from_bits(other)).filter(|other| other.admits(callee))
    }

    #[inline(never)]
    pub fn full_step(
        &mut self,
        position: &mut Position,
        registers: &mut Registers,
        is_partial: bool,
    ) -> Result<(), (End, u64)> {
        let (address, process) = (position.frame().code_address(), Own(Cell::new(self.stack)));
        let is_exact = matches!(address, CodeAddress::Exact(_));
        let binary = process.binary(address);
        // The analysis of generated code is not repeated where it has been seen to fail.
        let is_hopeless = binary.is_none()
            && !is_exact
            && self
                .shortcut(address)
                .is_some_and(Shortcut::is_frame_pointer);
        let Some(tools) = self.tools.as_mut() else {
            return Err((End::NoUnwindInfo, address.address()));
        };
        let mut stepped = Err((End::Unmapped, address.address()));
        if binary.is_some() || is_hopeless || is_exact {
            stepped =
                tools
                    .stepper
                    .step(&process, binary.as_ref(), position, registers, is_partial);
        }
        if binary.is_none()
            && !is_hopeless
            && matches!(stepped, Err((End::Unmapped, _)))
            && let Some(excerpt) = Excerpt::read(address, tools)
        {
            stepped = tools.stepper.step(
                &process,
                Some(&excerpt.module(tools.code)),
                position,
                registers,
                is_partial,
            );
        }
        self.stack = process.0.get();
        stepped
    }
}

impl Host for Reader<'_, '_> {
    #[inline(always)]
    fn word(&mut self, address: u64) -> Option<u64> {
        self.stack.word(address)
    }

    #[inline(always)]
    fn shortcut(&mut self, address: CodeAddress) -> Option<Shortcut> {
        let question = Question::Rule(address);
        Some(Shortcut::from_bits(match self.verified.at_once(question) {
            Some(bits) => bits,
            None => self.search(question, true)?,
        }))
    }

    #[inline(always)]
    fn caller(&mut self, address: u64, callee: Shortcut, is_sure: bool) -> Option<Shortcut> {
        match self
            .verified
            .at_once(Question::Caller(address, callee))
            .map(Shortcut::from_bits)
        {
            Some(found) if found.admits(callee) => Some(found),
            _ => self.search_caller(address, callee, is_sure),
        }
    }

    #[inline(always)]
    fn at_once(&self, slot: u64) -> Option<(u64, Shortcut)> {
        let address = self.stack.word_at_once(slot)? & machine::address_bits();
        let bits = self
            .verified
            .at_once(Question::Rule(CodeAddress::Return(address)))?;
        Some((address, Shortcut::from_bits(bits)))
    }

    #[inline]
    fn is_generated(&mut self, address: u64) -> bool {
        loader::find(address).is_none()
            && self
                .verified
                .at_once(Question::Rule(CodeAddress::Return(address)))
                .is_none()
    }

    #[inline(always)]
    fn address_bits(&self) -> u64 {
        machine::address_bits()
    }
}

/// This process, as a full step sees it.
struct Own(Cell<Window>);

impl Memory for Own {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        let mut stack = self.0.get();
        let mut bytes = buffer.iter_mut().zip(0..).map(|(byte, offset)| {
            let at = address.checked_add(offset)?;
            *byte = stack.word(at & !7)?.to_ne_bytes()[at as usize % 8];
            Some(())
        });
        let is_read = bytes.all(|byte| byte.is_some());
        self.0.set(stack);
        is_read
    }
}

impl Process for Own {
    fn binary(&self, address: CodeAddress) -> Option<Module<'_>> {
        Some(binary_at(address.lookup_address())?.2)
    }

    fn returns_to_generated(&self, address: u64) -> bool {
        self.binary(CodeAddress::Return(address)).is_none() && generated::is_return_address(address)
    }

    fn may_be_code(&self, address: u64) -> bool {
        is_readable(address)
    }
}
