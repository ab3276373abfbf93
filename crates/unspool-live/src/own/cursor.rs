//! A walk of this process's own stack that its caller advances.

use std::fmt;

use unspool::in_place::Position;
use unspool::{End, Frame, Registers};

use super::answers::Verified;
use super::machine::{self, ARCH};
use super::scratch::{self, Tools};
use super::stack::Window;
use super::walk::Reader;

/// One frame of a stack of this process, from which a walk goes on when told to. It owns nothing, and serves wherever
/// [`trace`](super::trace) does. It tests each page of the stack that it reads, so that may be any thread's or fiber's.
///
/// A step follows the cached rules, which know only sp and the frame pointer. The other registers are recovered when they
/// are asked for.
///
/// ```
/// # #[cfg(target_env = "gnu")] unsafe {
/// let mut context = std::mem::zeroed();
/// libc::getcontext(&mut context);
/// let registers = unspool_elf::interrupted_registers((&raw const context).cast()).unwrap();
/// let mut cursor = unspool_live::Cursor::new(registers);
/// while let Ok(frame) = cursor.step() {
///     println!("{:#x} {:?}", frame.address(), cursor.registers());
/// }
/// assert_eq!(cursor.step(), Err(unspool::End::Root));
/// # }
/// ```
#[derive(Clone)]
pub struct Cursor {
    position: Position,
    /// The last frame of which all registers are known, and how many steps ago that was.
    anchor: Position,
    registers: Registers,
    behind: usize,
    stack: Window,
    verified: Verified,
}

impl Cursor {
    /// A cursor at the instruction that these registers are about to run.
    ///
    /// # Safety
    ///
    /// For as long as the cursor is used, the frames above those registers stay as they are, and their code stays loaded.
    #[inline]
    pub unsafe fn new(mut registers: Registers) -> Self {
        registers.set_pointer_auth_mask(!machine::address_bits());
        let position = machine::position_of(&registers);
        Self {
            position,
            anchor: position,
            registers,
            behind: 0,
            stack: Window::NONE,
            verified: Verified::new(),
        }
    }

    /// The current frame.
    #[inline]
    pub fn frame(&self) -> Frame {
        self.position.frame()
    }

    /// Moves to the caller, or stays and says why it cannot. That is [`End::NoUserStack`] where `trace` gives `None`.
    #[inline]
    pub fn step(&mut self) -> Result<Frame, End> {
        let stepped = self.read(None, Self::follow);
        stepped.unwrap_or_else(|| self.step_with_tools())?;
        Ok(self.frame())
    }

    /// The current frame's registers, as [`unspool::Cursor::registers`] gives them.
    pub fn registers(&mut self) -> Registers {
        if self.behind > 0 {
            self.with_tools(Self::catch_up);
        }
        let frame = self.frame();
        match self.behind {
            0 => self.registers.of_frame(frame.code_address()),
            _ => Registers::new(ARCH, frame.address(), frame.stack_pointer().unwrap_or(0)),
        }
    }

    /// Takes one step by a shortcut. `None` if there is none.
    #[inline]
    fn follow(&mut self, reader: &mut Reader<'_, '_>) -> Option<Result<(), End>> {
        let mut has_moved = false;
        let end = self
            .position
            .follow(reader, |_| !std::mem::replace(&mut has_moved, true));
        self.behind += usize::from(has_moved);
        if has_moved {
            Some(Ok(()))
        } else {
            end.map(Err)
        }
    }

    #[cold]
    #[inline(never)]
    fn step_with_tools(&mut self) -> Result<(), End> {
        let stepped = self.with_tools(|this, reader| {
            this.follow(reader)
                .unwrap_or_else(|| match this.full_step(reader) {
                    Err(End::RegisterMissing) if this.behind > 0 => {
                        this.catch_up(reader);
                        this.full_step(reader)
                    }
                    stepped => stepped,
                })
        });
        stepped.unwrap_or(Err(End::NoUserStack))
    }

    fn full_step(&mut self, reader: &mut Reader<'_, '_>) -> Result<(), End> {
        let (mut registers, is_partial) = (self.registers.clone(), self.behind > 0);
        reader
            .full_step(&mut self.position, &mut registers, is_partial)
            .map_err(|(end, _)| end)?;
        match is_partial {
            true => self.behind += 1,
            false => (self.anchor, self.registers) = (self.position, registers),
        }
        Ok(())
    }

    /// Brings the anchor to the current frame by full steps.
    fn catch_up(&mut self, reader: &mut Reader<'_, '_>) {
        let (mut anchor, mut registers) = (self.anchor, self.registers.clone());
        let place =
            |position: &Position| (position.frame().address(), position.frame().stack_pointer());
        let is_done =
            (0..self.behind).all(|_| reader.full_step(&mut anchor, &mut registers, false).is_ok());
        if is_done && place(&anchor) == place(&self.position) {
            (self.anchor, self.registers, self.behind) = (anchor, registers, 0);
        }
    }

    fn with_tools<R>(
        &mut self,
        mut body: impl FnMut(&mut Self, &mut Reader<'_, '_>) -> R,
    ) -> Option<R> {
        let mut result = None;
        scratch::borrow(|lease| {
            lease.with_tools(&mut |mut tools| result = Some(self.read(Some(&mut tools), &mut body)))
        });
        result
    }

    /// Lends what is known of the stack and the libraries to a reader.
    #[inline(always)]
    fn read<R>(
        &mut self,
        tools: Option<&mut Tools<'_>>,
        body: impl FnOnce(&mut Self, &mut Reader<'_, '_>) -> R,
    ) -> R {
        let mut reader = Reader {
            stack: self.stack,
            verified: self.verified.clone(),
            tools,
        };
        let result = body(self, &mut reader);
        (self.stack, self.verified) = (reader.stack, reader.verified);
        result
    }
}

impl fmt::Debug for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cursor")
            .field("frame", &self.frame())
            .finish_non_exhaustive()
    }
}
