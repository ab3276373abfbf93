//! DWARF expressions, as CFI uses them (DWARF 5, 2.5 and 6.4.2).

use core::ops::Range;

use gimli::{EvaluationResult, Location, Operation, Piece, Value};

use super::Slice;
use super::cursor::Cursor;
use crate::Arch;
use crate::rule::registers::slot_of;
use crate::rule::{Cfa, Expression, Recover};

/// The most operations that one expression may run. Those in real binaries run about a dozen.
const MAX_EXPRESSION_STEPS: u32 = 1000;
/// The most values on an expression's stack.
const MAX_EXPRESSION_STACK: usize = 32;

struct Storage;

impl<'a> gimli::EvaluationStorage<Slice<'a>> for Storage {
    type Stack = [Value; MAX_EXPRESSION_STACK];
    type ExpressionStack = [(Slice<'a>, Slice<'a>); 0];
    type Result = [Piece<Slice<'a>>; 1];
}

/// What an expression can ask for.
pub(crate) enum Operand {
    Register(u16),
    Memory { address: u64, size: u8 },
}

impl Expression {
    pub(super) fn at(block: Cursor<'_>) -> Option<Self> {
        let (start, length) = (
            block.position().try_into().ok()?,
            block.rest().len().try_into().ok()?,
        );
        Some(Self { start, length })
    }
}

/// The value of an expression, with `cfa` on its stack. `None` if it is damaged.
pub(crate) fn evaluate<E>(
    arch: Arch,
    bytes: &[u8],
    cfa: Option<u64>,
    mut fetch: impl FnMut(Operand) -> Result<u64, E>,
) -> Result<Option<u64>, E> {
    let code = Slice::new(bytes, gimli::LittleEndian);
    let mut evaluation = gimli::Evaluation::<_, Storage>::new_in(code, encoding(arch));
    evaluation.set_max_iterations(MAX_EXPRESSION_STEPS);
    if let Some(cfa) = cfa {
        evaluation.set_initial_value(cfa);
    }
    let mut state = evaluation.evaluate();
    loop {
        state = match state {
            Ok(EvaluationResult::Complete) => break,
            Ok(EvaluationResult::RequiresRegister { register, .. }) => {
                let value = fetch(Operand::Register(register.0))?;
                evaluation.resume_with_register(Value::Generic(value))
            }
            Ok(EvaluationResult::RequiresMemory {
                address,
                size: size @ 1..=8,
                ..
            }) => {
                let value = fetch(Operand::Memory { address, size })?;
                evaluation.resume_with_memory(Value::Generic(value))
            }
            _ => return Ok(None),
        };
    }
    Ok(
        match evaluation.as_result().first().map(|piece| piece.location) {
            Some(Location::Address { address }) => Some(address),
            Some(Location::Register { register }) => Some(fetch(Operand::Register(register.0))?),
            Some(Location::Value { value }) => value.to_u64(u64::MAX).ok(),
            _ => None,
        },
    )
}

/// The rule of a `DW_CFA_def_cfa_expression`, in its simplest form.
pub(super) fn cfa(arch: Arch, block: Cursor<'_>) -> Option<Cfa> {
    let simple = || {
        let (register, offset, mut rest) = based_on_register(arch, block)?;
        let mut next = || (!rest.is_empty()).then(|| Operation::parse(&mut rest, encoding(arch)));
        let add = match (next(), next(), next()) {
            (None, ..) => return Some(Cfa::Register { register, offset }),
            (
                Some(Ok(Operation::Deref {
                    size,
                    space: false,
                    base_type,
                })),
                add,
                None,
            ) if size == arch.facts().word && base_type.0 == 0 => add,
            _ => return None,
        };
        match add {
            None => Some(Cfa::Deref {
                register,
                offset,
                add: 0,
            }),
            Some(Ok(Operation::PlusConstant { value })) => Some(Cfa::Deref {
                register,
                offset,
                add: value.try_into().ok()?,
            }),
            _ => None,
        }
    };
    simple().or_else(|| Expression::at(block).map(Cfa::Expression))
}

/// The CFA at `address` under the expression that linkers write for a whole x86 PLT, and the addresses that share it:
/// `sp + word`, and one word more from the end of each 16-byte stub's `push` on. Few expressions are so often met.
pub(super) fn in_plt(arch: Arch, bytes: &[u8], address: u64) -> Option<(Cfa, Range<u64>)> {
    // breg sp; breg pc; lit15; and; lit N; ge; lit log2(word); shl; plus
    let ((
        Arch::X86_64,
        &[
            0x77,
            8,
            0x80,
            0,
            0x3f,
            0x1a,
            pushed @ 0x30..0x40,
            0x2a,
            0x33,
            0x24,
            0x22,
        ],
    )
    | (
        Arch::X86,
        &[
            0x74,
            4,
            0x78,
            0,
            0x3f,
            0x1a,
            pushed @ 0x30..0x40,
            0x2a,
            0x32,
            0x24,
            0x22,
        ],
    )) = (arch, bytes)
    else {
        return None;
    };
    let (register, word, stub) = (arch.facts().sp, i32::from(arch.facts().word), address & !15);
    let middle = stub + u64::from(pushed & 15);
    Some(match address < middle {
        true => (
            Cfa::Register {
                register,
                offset: word,
            },
            stub..middle,
        ),
        false => (
            Cfa::Register {
                register,
                offset: 2 * word,
            },
            middle..stub.saturating_add(16),
        ),
    })
}

/// The rule of a `DW_CFA_expression`, in its simplest form.
pub(super) fn slot(arch: Arch, block: Cursor<'_>) -> Option<Recover> {
    match based_on_register(arch, block) {
        Some((register, offset, rest)) if rest.is_empty() => {
            Some(Recover::AtRegister { register, offset })
        }
        _ => Expression::at(block).map(Recover::AtExpression),
    }
}

/// Reads a leading `DW_OP_breg`, and gives the rest too.
fn based_on_register(arch: Arch, block: Cursor<'_>) -> Option<(u8, i32, Slice<'_>)> {
    let mut code = Slice::new(block.rest(), gimli::LittleEndian);
    match Operation::parse(&mut code, encoding(arch)).ok()? {
        Operation::RegisterOffset {
            register,
            offset,
            base_type,
        } if base_type.0 == 0 => Some((
            slot_of(arch, register.0)?,
            super::program::narrow(offset)?,
            code,
        )),
        _ => None,
    }
}

pub(super) fn encoding(arch: Arch) -> gimli::Encoding {
    gimli::Encoding {
        address_size: arch.facts().word,
        format: gimli::Format::Dwarf32,
        version: 5,
    }
}
