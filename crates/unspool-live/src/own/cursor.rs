//! A walk of this process's own stack that its caller advances.

use unspool::internal::Position;
use unspool::{End, Frame, Registers};

use super::machine::{self, ARCH};
use super::reader::{NoTools, Reader};
use super::scratch::{self, Tools};
use super::stack::Window;

/// One frame of a stack of this process, from which a walk goes on when told to. It owns nothing, and serves wherever
/// [`trace`](super::trace) does. It probes each page of the stack that it reads, so that may be any thread's or fiber's.
///
/// A step follows the cached rules, which know only sp and the frame pointer. The other registers are recovered when they
/// are asked for.
///
/// ```
/// # #[cfg(target_env = "gnu")] unsafe {
/// let mut context = std::mem::zeroed();
/// libc::getcontext(&mut context);
/// let registers = unspool_elf::interrupted_registers((&raw const context).cast()).unwrap();
/// let mut cursor = unspool_live::internal::Cursor::new(registers);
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
    reader: Reader<NoTools>,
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
            reader: Reader::new(Window::SUSPECT, NoTools),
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
        match self.position.step(&mut self.reader) {
            Ok(()) => self.behind += 1,
            Err(Some(end)) => return Err(end),
            Err(None) => self.step_with_tools()?,
        }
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

    #[cold]
    #[inline(never)]
    fn step_with_tools(&mut self) -> Result<(), End> {
        let stepped = self.with_tools(|this, reader| match this.position.step(reader) {
            Ok(()) => {
                this.behind += 1;
                Ok(())
            }
            Err(Some(end)) => Err(end),
            Err(None) => match this.full_step(reader) {
                Err(End::RegisterMissing) if this.behind > 0 => {
                    this.catch_up(reader);
                    this.full_step(reader)
                }
                stepped => stepped,
            },
        });
        stepped.unwrap_or(Err(End::NoUserStack))
    }

    fn full_step(&mut self, reader: &mut Reader<Tools<'_>>) -> Result<(), End> {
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
    fn catch_up(&mut self, reader: &mut Reader<Tools<'_>>) {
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
        mut body: impl FnMut(&mut Self, &mut Reader<Tools<'_>>) -> R,
    ) -> Option<R> {
        let mut result = None;
        scratch::borrow(|lease| {
            // What can be read there differs, by the protection keys.
            lease.with_tools(&mut |tools| {
                result = Some(body(self, &mut Reader::new(Window::SUSPECT, tools)))
            })
        });
        result
    }
}
