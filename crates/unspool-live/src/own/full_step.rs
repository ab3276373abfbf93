//! The steps that have no packed rule, and the registers that they may need.

use std::cell::Cell;

use unspool::internal::{Host, Module, PackedRule, Position, Process};
use unspool::{CodeAddress, End, Memory, Registers};

use super::answers::{Question, binary_at};
use super::generated::{self, Excerpt};
use super::reader::Reader;
use super::stack::Window;
use super::system::is_readable;
use super::{loader, machine, registered};

/// An end, and the address that it concerns.
pub(super) type Ending = (End, u64);

/// A frame whose registers are recovered when they are needed. Packed rules track only sp and the frame pointer.
#[derive(Clone)]
pub(super) struct Tracker {
    pub position: Position,
    /// The last frame of which all registers are known, and how many steps ago that was.
    anchor: (Position, Registers),
    pub behind: usize,
}

impl Tracker {
    #[inline]
    pub fn new(position: Position, mut registers: Registers) -> Self {
        registers.set_pointer_auth_mask(!machine::address_bits());
        Self {
            position,
            anchor: (position, registers),
            behind: 0,
        }
    }

    /// The frame's registers, if they are up to date.
    pub fn registers(&self) -> Option<&Registers> {
        (self.behind == 0).then_some(&self.anchor.1)
    }

    /// Brings them up to date by full steps, and says whether those led here too.
    pub fn catch_up(&mut self, reader: &mut Reader<'_>) -> bool {
        let (mut position, mut registers) = self.anchor.clone();
        let place = |it: &Position| (it.frame().address(), it.frame().stack_pointer());
        let has_arrived = (0..self.behind)
            .all(|_| step(reader, &mut position, &mut registers, false).is_ok())
            && place(&position) == place(&self.position);
        if has_arrived {
            (self.anchor, self.behind) = ((position, registers), 0);
        }
        has_arrived
    }

    pub fn full_step(&mut self, reader: &mut Reader<'_>) -> Result<(), Ending> {
        if self.leave_generated_pc(reader).is_some() {
            self.behind += 1;
            return Ok(());
        }
        let (mut registers, is_partial) = (self.anchor.1.clone(), self.behind > 0);
        match step(reader, &mut self.position, &mut registers, is_partial) {
            Ok(()) if is_partial => self.behind += 1,
            Ok(()) => self.anchor = (self.position, registers),
            Err((End::RegisterMissing, _)) if is_partial && self.catch_up(reader) => {
                return self.full_step(reader);
            }
            Err(ending) => return Err(ending),
        }
        Ok(())
    }

    /// Steps from a pc in generated code by its packed rule. That pc may also be data to which a wild call has led. Only a
    /// call in a binary can show so, and then the full step must decide.
    fn leave_generated_pc(&mut self, reader: &mut Reader<'_>) -> Option<()> {
        let CodeAddress::Exact(pc) = self.position.frame().code_address() else {
            return None;
        };
        reader.stack.distrust();
        let caller = self.position.return_address_at_entry(reader)?;
        let is_in_binary = |address| loader::find(address).is_some();
        (!is_in_binary(pc) && !is_in_binary(caller)).then_some(())?;
        let rule = PackedRule::from_bits(reader.search(Question::Generated(pc))?);
        self.position.step_by(reader, rule).ok()
    }
}

/// [`Stepper::step`](unspool::internal::Stepper::step), with the frame's binary or an excerpt of its generated code.
#[inline(never)]
fn step(
    reader: &mut Reader<'_>,
    position: &mut Position,
    registers: &mut Registers,
    is_partial: bool,
) -> Result<(), Ending> {
    // Its rule may use any register.
    reader.stack.distrust();
    let (address, process) = (
        position.frame().code_address(),
        Own(Cell::new(reader.stack)),
    );
    let (binary, is_exact) = (
        process.binary(address),
        matches!(address, CodeAddress::Exact(_)),
    );
    // The analysis of generated code is not repeated where it has been seen to fail, unless CFI has been registered since.
    let needs_code = binary.is_none()
        && (is_exact
            || !reader
                .packed_rule(address)
                .is_some_and(PackedRule::is_frame_pointer)
            || registered::near_section(address.lookup_address()).is_some());
    let workspace = reader.workspace.as_mut().ok_or((End::NoUserStack, 0))?;
    let mut stepped = Err((End::Unmapped, address.address()));
    // A pc may be the target of a wild call.
    if !needs_code || is_exact {
        stepped =
            workspace
                .stepper
                .step(&process, binary.as_ref(), position, registers, is_partial);
    }
    if needs_code
        && matches!(stepped, Err((End::Unmapped, _)))
        && let Some(excerpt) = Excerpt::read(address, workspace)
    {
        let module = excerpt.module(workspace.code);
        stepped = workspace
            .stepper
            .step(&process, Some(&module), position, registers, is_partial);
    }
    reader.stack = process.0.get();
    stepped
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
