//! A walk of this process's own stack that its caller advances.

use unspool::{End, Frame, Registers};

use super::full_step::Tracker;
use super::machine::{self, ARCH};
use super::reader::Reader;
use super::scratch;
use super::stack::Window;

/// One frame of a stack of this process, from which a walk goes on when told to. It owns nothing, and serves wherever
/// [`trace`](super::trace) does. It probes each page of the stack that it reads, so that may be any thread's or fiber's.
#[derive(Clone)]
pub struct Cursor {
    tracker: Tracker,
    reader: Reader<'static>,
}

impl Cursor {
    /// A cursor at the instruction that these registers are about to run.
    ///
    /// # Safety
    ///
    /// For as long as the cursor is used, the frames above those registers stay as they are, and their code stays loaded.
    #[inline]
    pub unsafe fn new(registers: Registers) -> Self {
        Self {
            tracker: Tracker::new(machine::position_of(&registers), registers),
            reader: Reader::new(Window::SUSPECT, None),
        }
    }

    /// The current frame.
    #[inline]
    pub fn frame(&self) -> Frame {
        self.tracker.position.frame()
    }

    /// Moves to the caller, or stays and says why it cannot. That is [`End::NoUserStack`] where `trace` gives `None`.
    #[inline]
    pub fn step(&mut self) -> Result<Frame, End> {
        let stepped = step_by_packed_rule(&mut self.tracker, &mut self.reader).or_else(|| {
            self.with_workspace(|tracker, reader| {
                step_by_packed_rule(tracker, reader)
                    .unwrap_or_else(|| tracker.full_step(reader).map_err(|(end, _)| end))
            })
        });
        stepped.unwrap_or(Err(End::NoUserStack))?;
        Ok(self.frame())
    }

    /// The current frame's registers, as [`unspool::Cursor::registers`] gives them.
    pub fn registers(&mut self) -> Registers {
        if self.tracker.behind > 0 {
            self.with_workspace(Tracker::catch_up);
        }
        let frame = self.frame();
        match self.tracker.registers() {
            Some(registers) => registers.of_frame(frame.code_address()),
            None => Registers::new(ARCH, frame.address(), frame.stack_pointer().unwrap_or(0)),
        }
    }

    /// `body` gets a reader of its own, as open protection keys let it read more.
    #[cold]
    #[inline(never)]
    fn with_workspace<R>(
        &mut self,
        body: impl Fn(&mut Tracker, &mut Reader<'_>) -> R,
    ) -> Option<R> {
        let mut result = None;
        scratch::borrow(|lease| {
            lease.with_workspace(&mut |workspace| {
                result = Some(body(
                    &mut self.tracker,
                    &mut Reader::new(Window::SUSPECT, Some(workspace)),
                ))
            })
        });
        result
    }
}

/// Takes one step by a packed rule. `None` if there is none.
fn step_by_packed_rule(tracker: &mut Tracker, reader: &mut Reader<'_>) -> Option<Result<(), End>> {
    match tracker.position.step(reader) {
        Ok(()) => tracker.behind += 1,
        Err(end) => return end.map(Err),
    }
    Some(Ok(()))
}
