//! A walk through Java frames, which hands native code and stubs to the unwinder.

use std::ops::Range;

use unspool::{
    AddressSpace, Arch, CodeAddress, End, Frame, GeneratedCode, Memory, Method, Registers, Trace,
    Unwinder,
};
use unspool_elf::Binaries;

use super::Jvm;
use super::code_cache::Kind;
use super::compiled::Exit;
use super::interpreter::{Place, State};
use super::structs::Peer;
use super::x86::{RBP, RBX};

/// Under an interpreted frame's rbp.
const CALLER_SP: u64 = 8;
const METHOD: u64 = 24;

/// A thread of a JVM, as it was copied.
pub struct Thread<'a> {
    /// Any thread of its process that still lives.
    pub tid: u32,
    /// Two [times](crate::remote::clock) between which the copy was made.
    pub moment: Range<u64>,
    pub space: &'a AddressSpace,
    pub registers: &'a Registers,
    pub memory: &'a dyn Memory,
}

#[derive(Default)]
pub struct JavaStack {
    frames: Vec<Frame>,
    lacks_methods: bool,
    names: Vec<(u64, Option<GeneratedCode>)>,
}

/// Why a walk goes no further.
enum Stop {
    End(End, Option<u64>),
    /// What a step found cannot be a frame.
    Impossible,
}

const UNKNOWN: Stop = Stop::End(End::NoUnwindInfo, None);

/// What a frame in the JVM's code has called.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Callee {
    /// It was sampled or interrupted.
    Nothing,
    /// A Java method, or the VM by a stub that has a frame. The JVM itself can walk from such a call.
    Java,
    Deoptimizer,
    /// A stub or a C function that runs without a safepoint.
    Leaf,
}

struct Walk<'a> {
    jvm: &'a mut Jvm,
    thread: &'a Thread<'a>,
    unwinder: &'a mut Unwinder,
    binaries: &'a Binaries,
    stack: &'a mut JavaStack,
    /// Of the last frame.
    registers: Registers,
    callee: Callee,
    /// The numbers of frames and names before the first step that was not by the JVM's own rules. If an
    /// impossible frame follows, that step is taken to be the false one.
    doubtful: Option<(usize, usize)>,
}

impl Jvm {
    /// `None` if no frame is in the JVM's code. An interpreted method's frame has the address of its `Method`,
    /// so that it can have that method's name.
    pub fn unwind(
        &mut self,
        thread: &Thread<'_>,
        unwinder: &mut Unwinder,
        binaries: &Binaries,
    ) -> Option<Trace<'_>> {
        let registers = thread.registers.clone();
        if registers.arch() != Arch::X86_64 {
            return None;
        }
        let mut stack = std::mem::take(&mut self.stack);
        stack.lacks_methods = false;
        stack.names.clear();
        stack.frames.clear();
        let first = Frame::new(CodeAddress::Exact(registers.pc()), Method::Sampled);
        stack.frames.push(first);
        let mut walk = Walk {
            jvm: self,
            thread,
            unwinder,
            binaries,
            stack: &mut stack,
            registers,
            callee: Callee::Nothing,
            doubtful: None,
        };
        let (end, address) = loop {
            match walk.step() {
                Ok(()) => {}
                Err(Stop::End(end, address)) => break (end, address),
                Err(Stop::Impossible) => {
                    if let Some((frames, names)) = walk.doubtful {
                        walk.stack.frames.truncate(frames);
                        walk.stack.names.truncate(names);
                    }
                    break (End::NoUnwindInfo, None);
                }
            }
        };
        let has_java = !stack.names.is_empty();
        self.stack = stack;
        let frames = &self.stack.frames;
        let address = address.unwrap_or(frames.last()?.address());
        has_java.then(|| Trace::new(frames, end, address))
    }

    /// Whether a later copy of the last walk's thread could have more names.
    pub fn lacks_names(&self) -> bool {
        self.stack.lacks_methods || self.stack.names.iter().any(|(_, piece)| piece.is_none())
    }

    /// For each frame of the last walk that is in the JVM's code, its lookup address, and the piece that
    /// names it if that is certain.
    pub fn take_names(&mut self) -> impl Iterator<Item = (u64, Option<GeneratedCode>)> {
        self.stack.names.drain(..)
    }
}

impl Walk<'_> {
    /// Names the last frame, and adds at least one more.
    fn step(&mut self) -> Result<(), Stop> {
        let (pc, is_return) = (self.registers.pc(), self.callee != Callee::Nothing);
        let address = pc.wrapping_sub(is_return.into());
        if !self.jvm.code.contains(address) {
            self.through_native_code()
        } else if self.jvm.interpreter.range.contains(&address) {
            self.leave_interpreter()
        } else if is_return && pc == self.jvm.call_stub_return {
            // `call_stub`, by which C++ calls Java.
            let piece = self.jvm.call_stub.clone();
            self.stack.names.push((address, Some(piece)));
            let caller = self.caller_by(Exit::ByFramePointer)?;
            self.enter(caller, Method::Cfi, Callee::Leaf)
        } else {
            self.leave_blob(address)
        }
    }

    fn through_native_code(&mut self) -> Result<(), Stop> {
        let (thread, max_depth) = (self.thread, self.unwinder.max_depth());
        let (space, registers, memory) = (thread.space, &self.registers, thread.memory);
        let mut cursor = match self.callee {
            Callee::Nothing => self.unwinder.cursor(space, registers, memory),
            _ => self.unwinder.cursor_at_return(space, registers, memory),
        };
        if let [first] = &mut self.stack.frames[..] {
            *first = cursor.frame();
        }
        loop {
            let frame = cursor
                .step_loading(|handle, part| self.binaries.load(handle, part))
                .map_err(|end| Stop::End(end, cursor.end_address()))?;
            if self.stack.frames.len() >= max_depth {
                return Err(Stop::End(End::DepthLimit, None));
            }
            self.stack.frames.push(frame);
            if self.jvm.code.contains(frame.lookup_address()) {
                self.registers = cursor.registers().clone();
                self.callee = match frame.code_address() {
                    CodeAddress::Exact(_) => Callee::Nothing,
                    CodeAddress::Return(_) => Callee::Leaf,
                };
                return Ok(());
            }
        }
    }

    fn leave_interpreter(&mut self) -> Result<(), Stop> {
        let (pc, sp) = (self.registers.pc(), self.registers.sp());
        let is_return = self.callee != Callee::Nothing;
        let (address, piece) = (pc - u64::from(is_return), self.jvm.interpreter_name.clone());
        self.stack.names.push((address, Some(piece)));
        // The new frames have their sizes before they have their methods.
        if self.callee == Callee::Deoptimizer {
            return Err(UNKNOWN);
        }
        let caller = match self.jvm.interpreter.state(pc) {
            State::Framed => {
                let fp = self.register(RBP)?;
                if fp <= sp || fp % 8 != 0 {
                    return Err(Stop::Impossible);
                }
                let bytecode = fp.wrapping_sub(self.jvm.bytecode_slot);
                match sp <= bytecode {
                    true => {
                        self.name_method(self.word(fp.wrapping_sub(METHOD))?, self.word(bytecode)?)?
                    }
                    false if is_return => return Err(Stop::Impossible),
                    // The entry is still pushing.
                    false => self.name_method(self.register(RBX)?, 0)?,
                }
                let address = self.word(fp.wrapping_add(8))?;
                caller(
                    address,
                    self.word(fp.wrapping_sub(CALLER_SP))?,
                    Some(self.word(fp)?),
                )
            }
            State::Unframed {
                return_address,
                caller_sp,
                is_rbp_pushed,
                is_entering,
            } if self.callee != Callee::Java => {
                self.doubt();
                if is_entering && !is_return {
                    self.name_method(self.register(RBX)?, 0)?;
                }
                let address = match return_address {
                    Place::AboveSp(offset) => self.word(sp.wrapping_add(offset))?,
                    Place::Register(number) => self.register(number)?,
                };
                let fp = match is_rbp_pushed {
                    true => self.word(sp)?,
                    false => self.register(RBP)?,
                };
                let caller_sp = caller_sp.map_or(Ok(sp), |number| self.register(number))?;
                caller(address, caller_sp, Some(fp))
            }
            _ => return Err(UNKNOWN),
        };
        self.enter_from_java(caller, Callee::Java)
    }

    /// Gives the last frame the address of its method, if that is still the one that it ran. `bytecode` is 0
    /// in a native method. In JDK 8 a collection turns it into an index.
    fn name_method(&mut self, address: u64, bytecode: u64) -> Result<(), Stop> {
        let (peer, moment) = (Peer(self.thread.tid), &self.thread.moment);
        let Some(method) = self.jvm.methods.at(peer, address, moment) else {
            self.stack.lacks_methods = true;
            return Ok(());
        };
        let Range { start, end } = method.bytecodes;
        if !(start..=end).contains(&bytecode) && bytecode > end - start {
            return Err(Stop::Impossible);
        }
        if let (Some(frame), Some(name)) =
            (self.stack.frames.last_mut(), self.stack.names.last_mut())
        {
            let place = match frame.code_address() {
                CodeAddress::Exact(_) => CodeAddress::Exact(address),
                CodeAddress::Return(_) => CodeAddress::Return(address + 1),
            };
            *frame = Frame::new(place, frame.method());
            *name = (address, Some(method.piece.clone()));
        }
        Ok(())
    }

    fn leave_blob(&mut self, address: u64) -> Result<(), Stop> {
        let (peer, pc) = (Peer(self.thread.tid), self.registers.pc());
        let is_return = self.callee != Callee::Nothing;
        let blob = self.jvm.code.running(peer, address, &self.thread.moment);
        let piece = blob.map(|blob| beside(&blob.piece, &self.jvm.call_stub, address));
        self.stack.names.push((address, piece));
        let (kind, shape) = blob.map(|it| (it.kind, it.shape.clone())).ok_or(UNKNOWN)?;
        let (exit, callee) = match kind {
            Kind::Method if matches!(self.callee, Callee::Java | Callee::Deoptimizer) => {
                (shape.usual_exit().ok_or(Stop::Impossible)?, Callee::Java)
            }
            Kind::Method | Kind::Adapter => {
                self.doubt();
                let exit = self.jvm.code.exit(peer, pc, is_return);
                (exit.ok_or(UNKNOWN)?, Callee::Java)
            }
            // The return barrier: the virtual thread's older frames are still in the heap.
            Kind::Continuation if self.callee == Callee::Java => {
                return Err(Stop::End(End::StackSwitch, None));
            }
            Kind::Continuation => return Err(UNKNOWN),
            Kind::Dispatch if is_return => return Err(Stop::Impossible),
            Kind::Dispatch => {
                let exit = Exit::AboveSp {
                    offset: 8,
                    is_rbp_saved: false,
                };
                (exit, Callee::Java)
            }
            Kind::Stub | Kind::Juggler | Kind::Deoptimizer => {
                self.doubt();
                let callee = match kind {
                    Kind::Deoptimizer => Callee::Deoptimizer,
                    _ if shape.frame_size != 0 => Callee::Java,
                    _ => Callee::Leaf,
                };
                match shape.usual_exit().filter(|_| is_return) {
                    Some(exit) => (exit, callee),
                    None if kind == Kind::Stub => return self.analyse_stub(address, callee),
                    None => return Err(UNKNOWN),
                }
            }
        };
        // A thread that was read as it slept has no rbp until some function has saved it.
        let exit = match exit {
            Exit::ByFramePointer if is_return && self.registers.get(RBP).is_none() => {
                Exit::AboveSp {
                    offset: shape.frame_size,
                    is_rbp_saved: true,
                }
            }
            exit => exit,
        };
        let caller = self.caller_by(exit)?;
        // The jumps to other methods are called by their own. The exception handler looks like one of them.
        if pc >= shape.stubs && !is_return && !shape.code.contains(&caller.pc()) {
            return Err(UNKNOWN);
        }
        match kind {
            // The stub by which native code calls a method handle.
            Kind::Stub if self.callee == Callee::Java => {
                self.enter(caller, Method::Cfi, Callee::Leaf)
            }
            _ => self.enter_from_java(caller, callee),
        }
    }

    fn analyse_stub(&mut self, address: u64, callee: Callee) -> Result<(), Stop> {
        let mut space = self.thread.space.clone();
        let stub = self.jvm.code.stub(Peer(self.thread.tid), address);
        space.add_code(stub.ok_or(UNKNOWN)?);
        let (registers, memory) = (&self.registers, self.thread.memory);
        let mut cursor = match self.callee {
            Callee::Nothing => self.unwinder.cursor(&space, registers, memory),
            _ => self.unwinder.cursor_at_return(&space, registers, memory),
        };
        let frame = cursor
            .step_loading(|handle, part| self.binaries.load(handle, part))
            .map_err(|end| match end {
                End::SnapshotExhausted => Stop::End(end, cursor.end_address()),
                _ => UNKNOWN,
            })?;
        // rbp may be that of an interpreted frame further up.
        if frame.method() != Method::Code {
            return Err(UNKNOWN);
        }
        let caller = cursor.registers().clone();
        self.enter(caller, Method::Code, callee)
    }

    fn caller_by(&self, exit: Exit) -> Result<Registers, Stop> {
        let (sp, is_rbp_saved) = match exit {
            Exit::AboveSp {
                offset,
                is_rbp_saved,
            } => (self.registers.sp().wrapping_add(offset), is_rbp_saved),
            Exit::ByFramePointer => (self.register(RBP)?.wrapping_add(16), true),
        };
        if sp <= self.registers.sp() {
            return Err(Stop::Impossible);
        }
        let fp = match is_rbp_saved {
            true => Some(self.word(sp.wrapping_sub(16))?),
            false => self.registers.get(RBP),
        };
        Ok(caller(self.word(sp.wrapping_sub(8))?, sp, fp))
    }

    /// Only the JVM's code calls Java, and its stubs.
    fn enter_from_java(&mut self, caller: Registers, callee: Callee) -> Result<(), Stop> {
        match self.jvm.code.contains(caller.pc()) {
            true => self.enter(caller, Method::Cfi, callee),
            false => Err(Stop::Impossible),
        }
    }

    fn enter(&mut self, caller: Registers, method: Method, callee: Callee) -> Result<(), Stop> {
        let is_code = self.thread.space.lookup(caller.pc()).is_some();
        if !is_code || caller.sp() < self.registers.sp() {
            return Err(Stop::Impossible);
        }
        if self.stack.frames.len() >= self.unwinder.max_depth() {
            return Err(Stop::End(End::DepthLimit, None));
        }
        let frame = Frame::new(CodeAddress::Return(caller.pc()), method);
        self.stack.frames.push(frame);
        (self.registers, self.callee) = (caller, callee);
        Ok(())
    }

    fn doubt(&mut self) {
        self.doubtful
            .get_or_insert((self.stack.frames.len(), self.stack.names.len()));
    }

    fn register(&self, number: u16) -> Result<u64, Stop> {
        (self.registers.get(number)).ok_or(Stop::End(End::RegisterMissing, None))
    }

    fn word(&self, address: u64) -> Result<u64, Stop> {
        /// An address that is further from sp came from garbage.
        const MAX_FRAME: u64 = 8 << 20;
        let mut bytes = [0; 8];
        match self.thread.memory.read(address, &mut bytes) {
            true => Ok(u64::from_le_bytes(bytes)),
            false if address.wrapping_sub(self.registers.sp()) < MAX_FRAME => {
                Err(Stop::End(End::SnapshotExhausted, Some(address)))
            }
            false => Err(Stop::Impossible),
        }
    }
}

/// A piece cannot lie inside another. So this gives the side of `outer` that has `address`, if it has `inner`.
fn beside(outer: &GeneratedCode, inner: &GeneratedCode, address: u64) -> GeneratedCode {
    let (all, gap) = (outer.range(), inner.range());
    let side = match address {
        _ if !all.contains(&gap.start) => return outer.clone(),
        _ if address < gap.start => all.start..gap.start,
        _ => gap.end..all.end,
    };
    GeneratedCode::new(side).with_name(outer.name().unwrap_or_default().to_vec())
}

/// Java code preserves no other register.
fn caller(pc: u64, sp: u64, fp: Option<u64>) -> Registers {
    let mut registers = Registers::new(Arch::X86_64, pc, sp);
    if let Some(fp) = fp {
        registers.set(RBP, fp);
    }
    registers
}
