//! A DWARF expression written out for people, such as `[rsp+8]+16`.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use gimli::{DwOp, Operation, constants};

use super::Slice;
use super::expression::encoding;
use crate::Arch;
use crate::rule::registers::name_of;

/// Longer text is of a damaged expression, which can double it with each `dup`.
const MAX_TEXT: usize = 1024;

/// The value of an expression as a formula. One that branches is given as its list of operations.
/// `cfa` says that it begins with the CFA on its stack.
pub(crate) fn text(arch: Arch, bytes: &[u8], cfa: bool) -> String {
    formula(arch, bytes, cfa).unwrap_or_else(|| {
        let name = |(opcode, operation)| {
            let name = DwOp(opcode)
                .static_string()
                .unwrap_or("?")
                .trim_start_matches("DW_OP_");
            match operation {
                Operation::Bra { target } | Operation::Skip { target } => {
                    format!("{name} {target:+}")
                }
                Operation::PlusConstant { value } => format!("{name} {value}"),
                _ => operand(arch, &operation).unwrap_or_else(|| name.to_string()),
            }
        };
        let names: Vec<String> = operations(arch, bytes)
            .map_while(|it| it.map(name))
            .collect();
        format!("expr({})", names.join("; "))
    })
}

/// Each operation with its opcode, and then `None` if the rest is damaged.
fn operations(
    arch: Arch,
    bytes: &[u8],
) -> impl Iterator<Item = Option<(u8, Operation<Slice<'_>>)>> {
    let mut code = Slice::new(bytes, gimli::LittleEndian);
    core::iter::from_fn(move || {
        let opcode = *code.slice().first()?;
        Some(
            Operation::parse(&mut code, encoding(arch))
                .ok()
                .map(|operation| (opcode, operation)),
        )
    })
}

/// What an operation pushes, if it pops nothing.
fn operand(arch: Arch, operation: &Operation<Slice<'_>>) -> Option<String> {
    let name = |register: gimli::Register| {
        name_of(arch, register.0).map_or_else(|| format!("r{}", register.0), String::from)
    };
    Some(match *operation {
        Operation::UnsignedConstant { value } => value.to_string(),
        Operation::SignedConstant { value } => value.to_string(),
        Operation::Register { register }
        | Operation::RegisterOffset {
            register,
            offset: 0,
            ..
        } => name(register),
        Operation::RegisterOffset {
            register, offset, ..
        } => format!("{}{offset:+}", name(register)),
        _ => return None,
    })
}

fn formula(arch: Arch, bytes: &[u8], cfa: bool) -> Option<String> {
    let mut stack = Vec::from_iter(cfa.then(|| String::from("cfa")));
    let grouped = |text: String| match text.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        true => text,
        false => format!("({text})"),
    };
    for step in operations(arch, bytes) {
        let (opcode, operation) = step?;
        let value = match operation {
            Operation::Deref { .. } => format!("[{}]", stack.pop()?),
            Operation::PlusConstant { value } => format!("{}+{value}", stack.pop()?),
            Operation::Neg => format!("-{}", grouped(stack.pop()?)),
            Operation::Pick { index } => stack.iter().rev().nth(index.into())?.clone(),
            Operation::Drop => {
                stack.pop()?;
                continue;
            }
            _ => match sign(DwOp(opcode)) {
                Some(sign) => {
                    let (right, left) = (grouped(stack.pop()?), grouped(stack.pop()?));
                    format!("{left}{sign}{right}")
                }
                None => operand(arch, &operation)?,
            },
        };
        (value.len() <= MAX_TEXT).then(|| stack.push(value))?;
    }
    stack.pop()
}

/// The sign of an operation that pops two values.
fn sign(opcode: DwOp) -> Option<&'static str> {
    Some(match opcode {
        constants::DW_OP_plus => "+",
        constants::DW_OP_minus => "-",
        constants::DW_OP_mul => "*",
        constants::DW_OP_div => "/",
        constants::DW_OP_and => "&",
        constants::DW_OP_or => "|",
        constants::DW_OP_xor => "^",
        constants::DW_OP_shl => "<<",
        constants::DW_OP_shr | constants::DW_OP_shra => ">>",
        constants::DW_OP_eq => "==",
        constants::DW_OP_ne => "!=",
        constants::DW_OP_ge => ">=",
        constants::DW_OP_gt => ">",
        constants::DW_OP_le => "<=",
        constants::DW_OP_lt => "<",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use gimli::constants::*;

    use super::*;

    #[test]
    fn the_cfa_of_a_plt_stub_reads_as_a_formula() {
        let (rsp, rip) = ([DW_OP_breg7.0, 8], [DW_OP_breg16.0, 0]);
        let rest = [
            DW_OP_lit15,
            DW_OP_and,
            DW_OP_lit11,
            DW_OP_ge,
            DW_OP_lit3,
            DW_OP_shl,
            DW_OP_plus,
        ]
        .map(|op| op.0);
        let bytes = [&rsp[..], &rip, &rest].concat();
        assert_eq!(
            text(Arch::X86_64, &bytes, false),
            "(rsp+8)+(((rip&15)>=11)<<3)"
        );
    }

    #[test]
    fn an_expression_that_branches_is_listed() {
        let bytes = [DW_OP_breg0.0, 0, DW_OP_bra.0, 1, 0, DW_OP_deref.0];
        assert_eq!(text(Arch::X86_64, &bytes, true), "expr(rax; bra +1; deref)");
    }

    #[test]
    fn doubling_the_text_again_and_again_comes_to_an_end() {
        let bytes = [DW_OP_dup.0, DW_OP_plus.0].repeat(100);
        assert!(text(Arch::X86_64, &bytes, true).starts_with("expr(dup; plus; dup"));
    }
}
