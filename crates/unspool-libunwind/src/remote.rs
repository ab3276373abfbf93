//! Steps in another process, whose address space is learnt from the accessors as frames land in it.
//!
//! At first all of it is one module that is missing. A step may lead there, as nothing speaks against it. Then that
//! address is asked about, and the step is taken again, now with the checks that need the caller's code.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, PoisonError};

use unspool::{
    AddressSpace, Bytes, CodeAddress, End, Frame, Memory, Method, ModuleHandle, Options, Part,
    Registers, Unwinder, internal,
};

use crate::abi::{
    ARCH, Accessors, EBADFRAME, ENOINFO, ESTOPUNWIND, FORMAT_TABLE, IP, IS_X86, status_of,
};
use crate::fde::read;
use crate::image::{PAGE, Placed, copy, header_below};
use crate::space::{Front, MAPPED, Mapped, Target};

/// Where a process can have code. On aarch64 the bits above are a return address's signature.
const USER: Range<u64> = PAGE..1 << if IS_X86 { 56 } else { 48 };
/// How often sp may fail to rise in one walk. More is a circle.
const MAX_FALLS: u32 = 256;
/// The attempts at one step: for the frame, and for the caller that each kind of evidence gives.
const MAX_ATTEMPTS: usize = 8;

/// The source of generations, and of the numbers of walks.
static NUMBERS: AtomicU64 = AtomicU64::new(1);

thread_local! {
    static UNWINDER: Cell<Option<Box<Unwinder>>> = const { Cell::new(None) };
}

/// What an `unw_addr_space_t` points to.
#[repr(C)]
pub struct Space {
    pub front: Front,
    pub is_caching: AtomicBool,
    /// A step takes it out, so that no lock is held while an accessor runs.
    known: Mutex<Option<Box<Known>>>,
}

impl Space {
    pub const fn new(accessors: Accessors) -> Self {
        Self {
            front: Front {
                accessors,
                later: [0; 8],
                generation: AtomicU64::new(0),
            },
            is_caching: AtomicBool::new(false),
            known: Mutex::new(None),
        }
    }

    pub fn flush(&self) {
        self.front
            .generation
            .store(NUMBERS.fetch_add(1, Relaxed), Relaxed);
    }

    fn swap(&self, known: Option<Box<Known>>) -> Option<Box<Known>> {
        std::mem::replace(
            &mut self.known.lock().unwrap_or_else(PoisonError::into_inner),
            known,
        )
    }
}

#[derive(Clone)]
pub struct Cursor {
    pub target: Target,
    pub frame: Frame,
    pub registers: Registers,
    walk: u64,
    falls: u32,
}

impl Cursor {
    pub fn new(target: Target) -> Result<Self, c_int> {
        let registers = target.registers()?;
        let frame = Frame::new(CodeAddress::Exact(registers.pc()), Method::Sampled);
        let cursor = Self {
            target,
            frame,
            registers,
            walk: NUMBERS.fetch_add(1, Relaxed),
            falls: 0,
        };
        if !cursor.space().is_caching.load(Relaxed) {
            cursor.space().flush();
        }
        Ok(cursor)
    }

    fn space(&self) -> &Space {
        // SAFETY: every address space is one, and outlives the target.
        unsafe { &*self.target.space.cast() }
    }

    /// Whether a return address seems to lie at the top of the stack, as before a function has built its frame. The
    /// frame pointer, which has led to `caller`, would then pass over a frame.
    fn may_lack_frame(&self, caller: &Self) -> bool {
        /// A caller in the same binary or arena, which cannot be read either, lies within this distance.
        const NEAR: u64 = 16 << 20;
        let word = |address| read(&self.target, address).map(u64::from_le_bytes);
        let (sp, fp) = (self.registers.sp(), caller.registers.sp().wrapping_sub(16));
        let slot = if word(sp) == Some(fp) {
            sp.wrapping_add(8)
        } else {
            sp
        };
        let follows_call = |address: u64| {
            let code = read::<8>(&self.target, address.wrapping_sub(8));
            code.is_some_and(|code| {
                internal::Module::new(ARCH, address.wrapping_sub(8), &code)
                    .is_return_address(address)
            })
        };
        IS_X86
            && matches!(self.frame.code_address(), CodeAddress::Exact(_))
            && sp != fp
            && word(slot)
                .is_some_and(|top| top.abs_diff(self.frame.address()) < NEAR || follows_call(top))
    }

    /// As `unw_step`.
    pub fn step(&mut self) -> c_int {
        let generation = self.space().front.generation.load(Relaxed);
        let known = self
            .space()
            .swap(None)
            .filter(|known| known.generation == generation);
        let mut known = known.unwrap_or_else(|| Box::new(Known::new(generation)));
        let options = || Options::new().max_depth(2).cache_size(2 << 20);
        let unwinder = UNWINDER.try_with(Cell::take).ok().flatten();
        let mut unwinder = unwinder.unwrap_or_else(|| Box::new(Unwinder::with_options(options())));

        known.enter(self.walk);
        let stepped = known.checked_caller(self, &mut unwinder);
        self.space().swap(Some(known));
        _ = UNWINDER.try_with(|place| place.set(Some(unwinder)));
        match stepped {
            Ok(caller) if caller.falls > MAX_FALLS => EBADFRAME,
            Ok(caller) => {
                *self = caller;
                1
            }
            Err(status) => status,
        }
    }
}

/// What has been learnt of a process.
struct Known {
    generation: u64,
    space: AddressSpace,
    unknown: ModuleHandle,
    /// By the ids of the modules that last.
    copies: HashMap<u64, Copied>,
    /// Addresses that have no binary below them.
    barren: Vec<Range<u64>>,
    /// The latest walk, and the addresses of what holds only for that: generated code, a failure, or a mapping of one of
    /// the processes that share this address space.
    walk: u64,
    passing: Vec<Range<u64>>,
    /// Whether that walk has found other code in place of a copy.
    has_renewed: bool,
    is_32_bit: Option<bool>,
}

impl Known {
    fn new(generation: u64) -> Self {
        let (mut space, unknown) = (AddressSpace::new(), ModuleHandle::new());
        unknown.fill(Part::Main, None);
        space.map(USER, 0, unknown.clone());
        let (copies, barren, passing) = Default::default();
        Self {
            generation,
            space,
            unknown,
            copies,
            barren,
            walk: 0,
            passing,
            has_renewed: false,
            is_32_bit: None,
        }
    }

    fn enter(&mut self, walk: u64) {
        if std::mem::replace(&mut self.walk, walk) != walk {
            self.has_renewed = false;
            for range in self.passing.drain(..) {
                self.space.map(
                    range.start.max(USER.start)..range.end.min(USER.end),
                    0,
                    self.unknown.clone(),
                );
            }
        }
    }

    fn is_unreadable(&self, address: u64) -> bool {
        self.space
            .lookup(address)
            .is_some_and(|it| it.module().is_none())
    }

    /// The cursor after one step. The error is what `unw_step` returns.
    ///
    /// A caller of libunwind cannot tell how a frame was found, so a frame pointer in code that cannot be read must
    /// pass more tests here than in a trace, where it has its label.
    fn checked_caller(&mut self, from: &Cursor, unwinder: &mut Unwinder) -> Result<Cursor, c_int> {
        let (target, address) = (&from.target, from.frame.lookup_address());
        // perf asks us of 32-bit processes too.
        let is_32_bit = || read(target, header_below(target, address)) == Some(*b"\x7fELF\x01");
        if from.registers.sp() >> 32 == 0 && *self.is_32_bit.get_or_insert_with(is_32_bit) {
            return Err(ENOINFO);
        }
        let caller = self.caller(from, unwinder)?;
        if caller.frame.method() == Method::FramePointer {
            if self.is_unreadable(address) && from.may_lack_frame(&caller) {
                return Err(ENOINFO);
            }
            // Only the chain's going on tells it from other data.
            if self.is_unreadable(caller.frame.lookup_address()) {
                self.caller(&caller, unwinder).map_err(|_| EBADFRAME)?;
            }
        }
        Ok(caller)
    }

    fn caller(&mut self, from: &Cursor, unwinder: &mut Unwinder) -> Result<Cursor, c_int> {
        let (target, address) = (&from.target, from.frame.lookup_address());
        // A return address has been asked about in the step that found it.
        let is_exact = matches!(from.frame.code_address(), CodeAddress::Exact(_));
        if is_exact {
            self.learn(target, address)?;
        }
        if is_exact && self.space.lookup(address).is_none() {
            // A wild call has left its return address here.
            let link = match IS_X86 {
                true => read(target, from.registers.sp()).map(u64::from_le_bytes),
                false => from.registers.get(IP as u16),
            };
            _ = link.map(|link| self.learn(target, link.wrapping_sub(1)));
        }
        for _ in 0..MAX_ATTEMPTS {
            let mut cursor = match from.frame.code_address() {
                CodeAddress::Exact(_) => unwinder.cursor(&self.space, &from.registers, target),
                CodeAddress::Return(_) => {
                    unwinder.cursor_at_return(&self.space, &from.registers, target)
                }
            };
            let (stepped, registers) = (cursor.step(), cursor.registers().clone());
            // An accessor that wants to stop at the caller is asked again in the step from there.
            let has_learnt = match stepped {
                Ok(frame) => self.learn(target, frame.lookup_address()) == Ok(true),
                Err(End::Root) => false,
                Err(_) => self.learn(target, address)?,
            };
            if has_learnt {
                continue;
            }
            let is_by_cfi = match stepped {
                Ok(frame) => matches!(frame.method(), Method::Cfi | Method::Signal),
                Err(end) => matches!(end, End::Root | End::SnapshotExhausted),
            };
            let is_function = || {
                self.copy_at(address)
                    .is_some_and(|(copy, _)| copy.is_function)
            };
            if !is_by_cfi && is_function() && self.add_binary(target, address) {
                continue;
            }
            let falls = from.falls + u32::from(registers.sp() <= from.registers.sp());
            return Ok(Cursor {
                frame: stepped.map_err(status_of)?,
                registers,
                falls,
                ..*from
            });
        }
        Err(EBADFRAME)
    }

    /// Makes sure that the code at an address is known, and says whether anything has changed.
    fn learn(&mut self, target: &Target, address: u64) -> Result<bool, c_int> {
        match self
            .copy_at(address)
            .map(|(copy, offset)| copy.is_stale(target, address, offset, self.walk))
        {
            Some(true) if !self.has_renewed => {
                *self = Self {
                    walk: self.walk,
                    has_renewed: true,
                    ..Self::new(self.generation)
                };
            }
            Some(_) => return Ok(false),
            None => {}
        }
        let handle = self
            .space
            .lookup(address)
            .and_then(|mapping| mapping.module());
        let page = address & !(PAGE - 1)..(address | (PAGE - 1)).saturating_add(1);
        if handle.is_none_or(|handle| handle.id() != self.unknown.id()) && address >= USER.start {
            return Ok(false);
        }
        MAPPED.try_with(Cell::take).ok();
        let info = target.proc_info(address, true);
        let passing = match (MAPPED.try_with(Cell::take).ok().flatten(), info) {
            (_, Err(ESTOPUNWIND)) => return Err(ESTOPUNWIND),
            _ if address < USER.start => return Ok(false),
            (Some(Mapped::Module(placed)), _) => self.add(placed),
            (Some(Mapped::Registered(piece)), _) => {
                let range = piece.range();
                self.space.add_code(piece);
                range
            }
            (Some(Mapped::Nothing), _) => {
                self.space.unmap(page.clone());
                page
            }
            (None, info) => {
                let info = info.ok().filter(|info| info.format == FORMAT_TABLE);
                if let Some(function) =
                    info.and_then(|info| Placed::function(target, &info, address))
                {
                    self.keep(target, function, true);
                    return Ok(true);
                }
                if self.add_binary(target, address) {
                    return Ok(true);
                }
                // perf can read no generated code, and does not say whether there is any.
                match Placed::generated(target, address, USER) {
                    Some(placed) => _ = self.add(placed),
                    None => self.space.map_generated(page.clone()),
                }
                page
            }
        };
        self.passing.push(passing);
        Ok(true)
    }

    fn add_binary(&mut self, target: &Target, address: u64) -> bool {
        read::<1>(target, address).is_some()
            && !self.barren.iter().any(|range| range.contains(&address))
            && match Placed::binary(target, address) {
                Ok(placed) => {
                    self.keep(target, placed, false);
                    true
                }
                Err(searched) => {
                    self.barren.retain(|range| range.start != searched.start);
                    self.barren.push(searched);
                    false
                }
            }
    }

    fn add(&mut self, placed: Placed) -> Range<u64> {
        self.space
            .map(placed.range.clone(), placed.file_offset, placed.handle);
        placed.range
    }

    fn keep(&mut self, target: &Target, placed: Placed, is_function: bool) {
        let witness = (
            placed.witness.start,
            copy(target, placed.witness.clone()).unwrap_or_default(),
        );
        let copied = Copied {
            bytes: placed.bytes.clone(),
            is_function,
            witness,
            verified_in: Cell::new(self.walk),
        };
        self.copies.insert(placed.handle.id(), copied);
        self.add(placed);
    }

    /// The copy that holds an address, and the offset in it.
    fn copy_at(&self, address: u64) -> Option<(&Copied, usize)> {
        let mapping = self.space.lookup(address)?;
        Some((
            self.copies.get(&mapping.module()?.id())?,
            mapping.file_offset_of(address) as usize,
        ))
    }
}

/// A function or a binary, as it was when it was read.
struct Copied {
    bytes: Bytes,
    is_function: bool,
    /// The address and the bytes of its [`Placed::witness`].
    witness: (u64, Vec<u8>),
    /// The last walk that found those unchanged.
    verified_in: Cell<u64>,
}

impl Copied {
    /// Whether other code lies at an address, which was at this offset. perf does not flush when a library takes
    /// another's place.
    fn is_stale(&self, target: &Target, address: u64, offset: usize, walk: u64) -> bool {
        let has_changed = |address, then: &[u8]| {
            let now = &mut [0; 64][..then.len().min(64)];
            target.read(address, now) && !then.starts_with(now)
        };
        let code = self
            .bytes
            .get(offset.wrapping_sub(address as usize % 8)..)
            .and_then(|rest| rest.get(..8));
        if self.verified_in.get() != walk && has_changed(self.witness.0, &self.witness.1) {
            return true;
        }
        self.verified_in.set(walk);
        code.is_some_and(|then| has_changed(address & !7, then))
    }
}
