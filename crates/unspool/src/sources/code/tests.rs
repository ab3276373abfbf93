//! Each test is one shape of x86 code, and the frame that it has at marked places.

use alloc::vec::Vec;

use super::{Scratch, row};
use crate::rule::{Cfa, End, Recover, Rule};
use crate::{AddressSpace, Arch, Bytes, CallChecker, CodeAddress, Frame, Function, Method, Module, Role, Verdict};
use Line::*;

const BASE: u64 = 0x1000;
const RBX: usize = 3;
const RBP: u8 = 6;
const RSP: u8 = 7;
const ESP: u8 = 4;

const PUSH_BX: Line = Raw(&[0x53]);
const POP_BX: Line = Raw(&[0x5b]);
const PUSH_AX: Line = Raw(&[0x50]);
const CLEAR_BX: Line = Raw(&[0x31, 0xdb]);
const ENTER_FRAME: Line = Raw(&[0x55, 0x48, 0x89, 0xe5]);
const LEAVE: Line = Raw(&[0xc9]);
const RET: Line = Raw(&[0xc3]);
const TRAP: Line = Raw(&[0x0f, 0x0b]);
const CALL_AX: Line = Raw(&[0xff, 0xd0]);
const JUMP_AX: Line = Raw(&[0xff, 0xe0]);
const SYSCALL: Line = Raw(&[0x0f, 0x05]);

type Analysis = Option<Result<Rule, End>>;

pub(super) fn analyze(scratch: &mut Scratch, module: &Module, address: CodeAddress) -> Analysis {
    row(scratch, module.image(), address).map(|row| row.rule)
}

#[derive(Clone, Copy)]
enum Line {
    Raw(&'static [u8]),
    Label(&'static str),
    /// A label that is also a symbol, up to the next one.
    Symbol(&'static str, Role),
    Call(&'static str),
    Jump(&'static str),
    JumpIfZero(&'static str),
    /// `add $n, %rsp`
    MoveSp(i8),
    Align,
}

struct Code {
    module: Module,
    labels: Vec<(&'static str, u64)>,
}

fn assemble(arch: Arch, lines: &[Line]) -> Code {
    let (mut bytes, mut labels, mut symbols, mut fixes) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for &line in lines {
        let here = BASE + bytes.len() as u64;
        let mut relative = |opcode: &[u8], label| {
            bytes.extend(opcode.iter().chain(&[0; 4]));
            fixes.push((bytes.len(), label));
        };
        match line {
            Call(label) => relative(&[0xe8], label),
            Jump(label) => relative(&[0xe9], label),
            JumpIfZero(label) => relative(&[0x0f, 0x84], label),
            Raw(raw) => bytes.extend(raw),
            Label(name) => labels.push((name, here)),
            Symbol(name, role) => {
                labels.push((name, here));
                symbols.push((here, role));
            }
            MoveSp(by) => bytes.extend(&[0x48, 0x83, 0xc4, by as u8][usize::from(arch == Arch::X86)..]),
            Align => bytes.resize(bytes.len().next_multiple_of(16), 0x90),
        }
    }
    let find = |name| labels.iter().find(|(label, _)| *label == name).map(|&(_, address)| address);
    for (end, label) in fixes {
        let distance = find(label).unwrap().wrapping_sub(BASE + end as u64) as u32;
        bytes[end - 4..end].copy_from_slice(&distance.to_le_bytes());
    }
    let ends = symbols.iter().skip(1).map(|&(start, _)| start).chain([BASE + bytes.len() as u64]);
    let functions = symbols.iter().zip(ends).map(|(&(start, role), end)| Function::new(start, end - start).with_role(role));
    let mut builder = Module::builder(arch).functions(functions).code(BASE, Bytes::new(bytes));
    if let Some(entry) = find("entry") {
        builder = builder.entry_point(entry);
    }
    Code { module: builder.build(), labels }
}

fn x86_64(lines: &[Line]) -> Code {
    assemble(Arch::X86_64, lines)
}

fn function(name: &'static str) -> Line {
    Symbol(name, Role::Ordinary)
}

impl Code {
    fn address(&self, name: &str) -> u64 {
        self.labels.iter().find(|(label, _)| *label == name).unwrap().1
    }

    fn analyze(&self, address: CodeAddress) -> Analysis {
        analyze(&mut Scratch::new(), &self.module, address)
    }

    fn at(&self, label: &str) -> Analysis {
        self.analyze(CodeAddress::Exact(self.address(label)))
    }

    fn returning_to(&self, label: &str) -> Analysis {
        self.analyze(CodeAddress::Return(self.address(label)))
    }

    fn check(&self, return_address: &str, callee: &str) -> crate::Call {
        let mut space = AddressSpace::new();
        space.map(BASE..2 * BASE, BASE, self.module.clone().into());
        let caller = Frame::new(CodeAddress::Return(self.address(return_address)), Method::Cfi);
        let callee = Frame::new(CodeAddress::Exact(self.address(callee)), Method::Sampled);
        CallChecker::new().check(&space, &caller, &callee)
    }
}

#[track_caller]
fn rule(analysis: Analysis) -> Rule {
    analysis.expect("no rule").expect("a root")
}

#[track_caller]
fn assert_cfa(analysis: Analysis, register: u8, offset: i32) {
    assert_eq!(rule(analysis).cfa, Cfa::Register { register, offset });
}

#[test]
fn follows_a_prologue_and_an_epilogue() {
    let code = x86_64(&[Label("a"), PUSH_BX, CLEAR_BX, MoveSp(-32), Label("b"), MoveSp(32), POP_BX, Label("c"), RET]);
    assert_cfa(code.at("a"), RSP, 8);
    assert_cfa(code.at("b"), RSP, 48);
    assert_cfa(code.at("c"), RSP, 8);
    let saved = ["a", "b", "c"].map(|label| rule(code.at(label)).registers[RBX]);
    assert_eq!(saved, [Recover::Same, Recover::AtCfa(-16), Recover::Same]);
}

#[test]
fn uses_the_frame_pointer_after_alloca() {
    let alloca = Raw(&[0x48, 0x29, 0xc4]); // sub %rax, %rsp
    let code = x86_64(&[ENTER_FRAME, alloca, CALL_AX, Label("a"), LEAVE, RET]);
    assert_cfa(code.returning_to("a"), RBP, 16);
}

#[test]
fn finds_a_stack_pointer_that_was_saved_in_a_realigned_frame() {
    let realign = Raw(&[0x48, 0x89, 0xe0, 0x48, 0x83, 0xe4, 0xc0]); // mov %rsp, %rax; and $-64, %rsp
    let restore = Raw(&[0x48, 0x8b, 0x24, 0x24]); // mov (%rsp), %rsp
    let code = x86_64(&[function("f"), realign, PUSH_AX, CALL_AX, Label("a"), restore, RET]);
    assert_eq!(rule(code.returning_to("a")).cfa, Cfa::Deref { register: RSP, offset: 0, add: 8 });
}

#[test]
fn a_loop_that_pushes_gives_no_rule() {
    let code = x86_64(&[function("f"), Label("loop"), PUSH_AX, Label("a"), JumpIfZero("loop"), CALL_AX, TRAP]);
    assert_eq!(code.at("a"), None);
}

#[test]
fn a_call_that_never_returns_does_not_run_into_the_next_function() {
    let code = x86_64(&[PUSH_BX, MoveSp(-16), Label("a"), CALL_AX, Label("b"), CLEAR_BX, RET]);
    assert_cfa(code.at("a"), RSP, 32);
    assert_cfa(code.returning_to("b"), RSP, 32);
    assert_cfa(code.at("b"), RSP, 8);
}

#[test]
fn a_call_that_never_returns_does_not_run_into_another_path() {
    let code = x86_64(&[
        PUSH_BX, JumpIfZero("other"), PUSH_AX, PUSH_AX, CALL_AX, Label("other"), CALL_AX, Label("a"), POP_BX, RET,
    ]);
    assert_cfa(code.returning_to("other"), RSP, 32);
    assert_cfa(code.returning_to("a"), RSP, 16);
}

#[test]
fn a_cold_part_that_calls_a_fatal_function_does_not_take_on_the_frame_of_the_next_part() {
    let cold = [TRAP, Label("cold"), Call("fatal"), Label("a"), MoveSp(32), POP_BX, RET, Label("fatal"), PUSH_BX, CALL_AX];
    // What follows `fatal`: a leaf, a function with a call that cannot be followed, and its own epilogue.
    for (next, returns) in [(&[RET][..], false), (&[PUSH_BX, CALL_AX, JUMP_AX], false), (&[POP_BX, RET], true)] {
        assert_eq!(x86_64(&[&cold, next].concat()).returning_to("a").is_some(), returns);
    }
}

#[test]
fn a_function_does_not_take_on_the_frame_of_the_one_before() {
    let code = x86_64(&[PUSH_BX, JumpIfZero("fail"), POP_BX, RET, Label("fail"), CALL_AX, Align, Label("thunk"), JUMP_AX]);
    assert_cfa(code.at("thunk"), RSP, 8);
}

#[test]
fn a_computed_jump_is_no_tail_call_while_there_is_a_frame() {
    let lines = [function("f"), PUSH_BX, JUMP_AX, Label("handler"), CLEAR_BX, JUMP_AX, function("g"), RET];
    assert_cfa(x86_64(&lines).at("handler"), RSP, 16);
    assert_eq!(x86_64(&lines[3..6]).at("handler"), None);
}

#[test]
fn a_handler_that_drops_a_saved_register_has_not_changed_it() {
    let code = x86_64(&[function("f"), Raw(&[0x55]), JUMP_AX, MoveSp(8), Label("a"), RET]);
    assert_eq!(rule(code.at("a")).registers[usize::from(RBP)], Recover::Same);
}

#[test]
fn a_cold_part_is_no_start() {
    let code = x86_64(&[Symbol("cold", Role::Fragment), CLEAR_BX, TRAP]);
    assert_eq!(code.at("cold"), None);
}

#[test]
fn the_lazy_path_of_a_plt_has_its_pushes() {
    let push_slot = Raw(&[0xff, 0x35, 0x02, 0x20, 0, 0]);
    let jump_next_slot = Raw(&[0xff, 0x25, 0x04, 0x20, 0, 0]);
    let code = x86_64(&[Label("plt"), push_slot, Label("b"), jump_next_slot, Label("a"), Raw(&[0x6a, 0]), Jump("plt")]);
    assert_cfa(code.at("a"), RSP, 8);
    assert_cfa(code.at("plt"), RSP, 16);
    assert_cfa(code.at("b"), RSP, 24);
}

#[test]
fn a_popped_return_address_is_in_its_register() {
    let (pop_di, push_di) = (Raw(&[0x5f]), Raw(&[0x57]));
    let found = rule(x86_64(&[pop_di, Label("a"), SYSCALL, push_di, RET]).at("a"));
    assert_eq!(found.cfa, Cfa::Register { register: RSP, offset: 0 });
    assert_eq!(found.return_address, Recover::Register { register: 5, offset: 0 });
}

#[test]
fn the_entry_point_and_a_new_thread_are_roots() {
    let code = x86_64(&[Label("entry"), Call("main"), Label("a"), Align, Label("main"), RET]);
    assert_eq!(code.returning_to("a"), Some(Err(End::Root)));
    assert_cfa(code.at("main"), RSP, 8);

    let (clone, clear_fp) = (Raw(&[0xb8, 56, 0, 0, 0]), Raw(&[0x31, 0xed]));
    let code = x86_64(&[clone, SYSCALL, JumpIfZero("child"), RET, Label("child"), clear_fp, CALL_AX, Label("a"), TRAP]);
    assert_eq!(code.returning_to("a"), Some(Err(End::Root)));
}

#[test]
fn a_callee_may_pop_its_argument_on_32_bit_x86() {
    let (read_pc, return_and_pop) = (Raw(&[0x8b, 0x1c, 0x24]), Raw(&[0xc2, 4, 0]));
    for call in [Call("callee"), CALL_AX] {
        let code = assemble(Arch::X86, &[
            function("f"), PUSH_BX, Call("thunk"), MoveSp(-4), PUSH_AX, call, Label("a"), PUSH_AX, CALL_AX, Label("b"),
            MoveSp(8), POP_BX, RET,
            function("thunk"), read_pc, RET,
            function("callee"), return_and_pop,
        ]);
        assert_cfa(code.returning_to("a"), ESP, 16);
        assert_cfa(code.returning_to("b"), ESP, 16);
        assert_cfa(code.at("callee"), ESP, 4);
    }
}

#[test]
fn steps_over_a_mask_move() {
    let kmovd = Raw(&[0xc5, 0xfb, 0x93, 0xd8]); // kmovd %k0, %ebx
    assert_eq!(rule(x86_64(&[Label("a"), kmovd, RET]).at("a")).registers[RBX], Recover::Undefined);
}

#[test]
fn the_budget_ends_a_search_through_endless_code() {
    let with_length = |length: u32| {
        let lines: Vec<_> = [Label("a")].into_iter().chain((0..length).map(|_| CLEAR_BX)).chain([RET]).collect();
        x86_64(&lines).at("a")
    };
    assert_cfa(with_length(50_000), RSP, 8);
    assert_eq!(with_length(super::BUDGET), None);
}

#[test]
fn each_kind_of_call_has_its_verdict() {
    let code = x86_64(&[
        function("main"), Call("f"), Label("after f"), CALL_AX, Label("after indirect"), Call("opaque"), Label("after opaque"),
        CLEAR_BX, Label("after none"), RET,
        function("f"), JumpIfZero("cold"), Jump("g"),
        function("g"), RET,
        Symbol("cold", Role::Fragment), TRAP,
        function("opaque"), JUMP_AX,
        function("bystander"), RET,
    ]);
    let verdict = |return_address, callee| code.check(return_address, callee).verdict();
    assert_eq!(verdict("after f", "f"), Verdict::Direct);
    assert_eq!(verdict("after indirect", "g"), Verdict::Indirect);
    assert_eq!(verdict("after f", "g"), Verdict::Tail);
    assert_eq!(verdict("after f", "cold"), Verdict::Tail);
    assert_eq!(verdict("after opaque", "g"), Verdict::Unknown);
    assert_eq!(verdict("after f", "bystander"), Verdict::Mismatch);
    assert_eq!(verdict("after none", "f"), Verdict::Mismatch);
    assert_eq!(code.check("after f", "g").tail_caller(), Some(code.address("f")));
    assert_eq!(code.check("after f", "cold").tail_caller(), None);
}

#[test]
fn calls_are_checked_without_symbols() {
    let stub = Raw(&[0xff, 0x25, 0, 0x20, 0, 0]);
    let code = x86_64(&[
        Call("f"), Label("after f"), Call("stub"), Label("after stub"), RET,
        Label("f"), JumpIfZero("inside"), RET, Label("inside"), RET,
        Label("bystander"), RET,
        Label("stub"), stub,
    ]);
    assert_eq!(code.check("after f", "inside").verdict(), Verdict::Direct);
    assert_eq!(code.check("after f", "bystander").verdict(), Verdict::Mismatch);
    assert_eq!(code.check("after stub", "bystander").verdict(), Verdict::Plt);
}

#[test]
fn any_bytes_give_the_same_answer_with_a_used_scratch() {
    let mut seed = 0x9e37_79b9_7f4a_7c15_u64;
    let mut random = move || {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        seed >> 33
    };
    // Random bytes alone seldom touch the stack.
    let x86: [&[u8]; 12] = [
        &[0x53], &[0x5b], &[0xc3], &[0xc9], &[0xff, 0xd0], &[0xff, 0xe0], &[0x74], &[0xeb],
        &[0x48, 0x81, 0xec], &[0x48, 0x89, 0xe5], &[0x48, 0x8b, 0xa4, 0x24], &[0xe8, 9, 0, 0, 0],
    ];
    let mut used = Scratch::new();
    let mut rules = 0;
    for round in 0..400 {
        let arch = [Arch::X86_64, Arch::X86, Arch::Aarch64, Arch::Arm, Arch::Riscv64][round % 5];
        let base = [0, BASE, u64::MAX - 255][round % 3];
        let mut bytes = Vec::new();
        while bytes.len() < 256 {
            match x86.get(random() as usize % 24).filter(|_| round % 5 < 2) {
                Some(instruction) => bytes.extend(*instruction),
                None => bytes.push(random() as u8),
            }
        }
        bytes.truncate(256);
        let function = (round % 2 == 0).then(|| Function::new(base + random() % 64, random() % 512));
        let module = Module::builder(arch).code(base, Bytes::new(bytes)).functions(function).entry_point(base + 200).build();
        for kind in [CodeAddress::Exact, CodeAddress::Return].into_iter().cycle().take(12) {
            let address = kind(base + random() % 256);
            let answer = analyze(&mut used, &module, address);
            assert_eq!(answer, analyze(&mut Scratch::new(), &module, address));
            rules += usize::from(matches!(answer, Some(Ok(_))));
        }
    }
    assert!(rules > 100);
}

#[test]
fn a_frame_pointer_holds_until_it_is_popped() {
    let (pop_bp, push_r12, clear_r13) = (Raw(&[0x5d]), Raw(&[0x41, 0x54]), Raw(&[0x4d, 0x31, 0xed]));
    let code = x86_64(&[
        function("f"), ENTER_FRAME, PUSH_BX, JumpIfZero("leave"), Label("loop"), clear_r13, CALL_AX, Label("a"), Jump("loop"),
        Label("leave"), POP_BX, pop_bp, Jump("gone"), Label("gone"), Jump("gone"),
        function("late"), ENTER_FRAME, CALL_AX, push_r12, Label("again"), CALL_AX, Label("b"), Jump("again"),
    ]);
    let framed = rule(code.returning_to("a"));
    assert_eq!(framed.cfa, Cfa::Register { register: RBP, offset: 16 });
    assert_eq!([RBX, 12, 13].map(|register| framed.registers[register]), [Recover::AtCfa(-24), Recover::Same, Recover::Undefined]);
    assert!(!matches!(code.at("gone"), Some(Ok(Rule { cfa: Cfa::Register { register: RBP, .. }, .. }))));
    assert_eq!(rule(code.returning_to("b")).registers[12], Recover::AtCfa(-24));
}

#[test]
fn a_start_with_no_symbol_is_sought_32_kibibytes_back() {
    let with_body = |bytes: usize| {
        let (start, end) = ([Call("f"), RET, Align, Raw(&[0xcc; 64]), Label("f"), PUSH_BX], [CALL_AX, Label("a"), TRAP]);
        let lines: Vec<_> = start.into_iter().chain((0..bytes / 2).map(|_| CLEAR_BX)).chain(end).collect();
        x86_64(&lines).returning_to("a")
    };
    assert_cfa(with_body(32_000), RSP, 16);
    assert_eq!(with_body(33_000), None);
}

#[test]
fn a_call_is_checked_through_300_000_instructions() {
    let with_length = |length: usize| {
        let start = [Call("f"), Label("after f"), RET, Label("bystander"), RET, Label("f")];
        let lines: Vec<_> = start.into_iter().chain((0..length).map(|_| CLEAR_BX)).chain([RET]).collect();
        x86_64(&lines).check("after f", "bystander").verdict()
    };
    assert_eq!(with_length(299_000), Verdict::Mismatch);
    assert_eq!(with_length(301_000), Verdict::Unknown);
}

#[test]
fn a_function_is_read_through_250_000_instructions() {
    let with_size = |size: usize| {
        let body = (0..size - 8).map(|_| Raw(&[0xfc])); // cld
        let lines: Vec<_> = [function("f"), ENTER_FRAME].into_iter().chain(body).chain([CALL_AX, Label("a"), TRAP]).collect();
        x86_64(&lines).returning_to("a")
    };
    assert_cfa(with_size(249_000), RBP, 16);
    assert_eq!(with_size(251_000), None);
}

#[test]
fn apx_pushes_and_pops_move_the_stack() {
    let pushes = Raw(&[0xd5, 0x08, 0x55, 0x62, 0xd4, 0x84, 0x18, 0xff, 0xf6]); // pushp %rbp; push2p %r14, %r15
    let pops = Raw(&[0x62, 0xd4, 0x8c, 0x18, 0x8f, 0xc7, 0xd5, 0x08, 0x5d]);
    let code = x86_64(&[function("f"), pushes, CALL_AX, Label("a"), pops, Label("b"), RET]);
    let saved = [6, 15, 14].map(|register| rule(code.returning_to("a")).registers[register]);
    assert_eq!(saved, [-16, -24, -32].map(Recover::AtCfa));
    assert_cfa(code.returning_to("a"), RSP, 32);
    assert_eq!(rule(code.at("b")), rule(code.at("f")));
}

#[test]
fn a_scratch_register_keeps_the_cfa_across_a_callee_that_leaves_it_alone() {
    let realign = Raw(&[0x49, 0x89, 0xe2, 0x48, 0x83, 0xe4, 0xc0]); // mov %rsp, %r10; and $-64, %rsp
    let restore = Raw(&[0x4c, 0x89, 0xd4]); // mov %r10, %rsp
    let with_helper = |body| {
        x86_64(&[function("helper"), body, RET, function("f"), realign, Call("helper"), Label("a"), Call("helper"), restore, RET])
    };
    assert_cfa(with_helper(Raw(&[0x31, 0xc0])).at("a"), 10, 8);
    assert_eq!(with_helper(Raw(&[0x4d, 0x31, 0xd2])).at("a"), None); // xor %r10, %r10
}

#[test]
fn a_long_function_without_a_frame_pointer_has_one_rule_for_its_body() {
    let body = (0..3000).flat_map(|_| [Raw(&[0x74, 2]), CLEAR_BX]);
    let end = [CALL_AX, Label("a"), PUSH_AX, Label("b"), MoveSp(8), POP_BX, RET];
    let code = x86_64(&[function("f"), PUSH_BX].into_iter().chain(body).chain(end).collect::<Vec<_>>());
    assert_cfa(code.returning_to("a"), RSP, 16);
    assert_cfa(code.at("b"), RSP, 24);
}

#[test]
fn a_function_with_more_jump_targets_than_one_pass_holds_has_all_its_rows() {
    let body = (0..2400).map(|_| Raw(&[0xeb, 1, 0xcc])); // A jump over a trap.
    let code = x86_64(&[function("f"), PUSH_BX].into_iter().chain(body).chain([CALL_AX, Label("a"), TRAP, function("g"), RET]).collect::<Vec<_>>());
    assert_cfa(code.returning_to("a"), RSP, 16);
}

#[test]
fn comparing_the_callers_frame_pointer_does_not_lose_it() {
    let compare = Raw(&[0x83, 0xfd, 0x0b, 0x72, 0x01, 0x90]); // cmp $11, %ebp; jb a; nop
    let code = x86_64(&[function("f"), compare, Label("a"), JumpIfZero("f"), RET]);
    assert_eq!(rule(code.at("a")).registers[usize::from(RBP)], Recover::Same);
}

/// `call body; pause; lfence; jmp`, and the label of the body.
fn retpoline(body: &'static str) -> [Line; 3] {
    [Call(body), Raw(&[0xf3, 0x90, 0x0f, 0xae, 0xe8, 0xeb, 0xf9]), Label(body)]
}

#[test]
fn a_retpoline_is_a_jump_or_a_return() {
    let (set_target, drop_address) = (Raw(&[0x48, 0x89, 0x04, 0x24]), Raw(&[0x48, 0x8d, 0x64, 0x24, 8]));
    let code = x86_64(&[
        &[Label("f"), PUSH_BX, Call("g"), Label("a"), POP_BX, Jump("return")][..],
        &[function("g"), PUSH_BX, Jump("call"), Label("inline")], &retpoline("b"), &[set_target, Label("c"), RET],
        &[Label("call"), Call("inline"), POP_BX, Jump("return"), function("return")], &retpoline("d"), &[drop_address, RET],
    ].concat());
    for (label, offset) in [("a", 16), ("inline", 8), ("b", 16), ("c", 16), ("return", 8), ("d", 16)] {
        assert_cfa(code.at(label), RSP, offset);
    }
}

#[test]
fn several_callees_in_a_row_may_pop_their_arguments() {
    let code = assemble(Arch::X86, &[
        function("f"), MoveSp(-12), JumpIfZero("out"), CALL_AX, Label("a"), MoveSp(-4), CALL_AX, Label("b"), MoveSp(-4),
        Label("out"), MoveSp(12), RET,
    ]);
    assert_cfa(code.at("a"), ESP, 12);
    assert_cfa(code.at("b"), ESP, 12);
}

#[test]
fn a_switch_of_context_takes_sp_from_where_it_takes_the_pc() {
    let load = Raw(&[0x48, 0x8b, 0x62, 8, 0xff, 0x72, 16]); // mov 8(%rdx), %rsp; push 16(%rdx)
    let found = rule(x86_64(&[Label("a"), load, RET]).at("a"));
    assert_eq!(found.cfa, Cfa::Deref { register: 1, offset: 8, add: 0 });
    assert_eq!(found.return_address, Recover::AtRegister { register: 1, offset: 16 });
}

#[test]
fn a_tail_call_brings_no_slots_into_the_next_function() {
    let code = x86_64(&[PUSH_BX, POP_BX, JumpIfZero("g"), RET, Label("g"), MoveSp(-24), Label("a"), TRAP]);
    assert_eq!(rule(code.at("a")).registers[RBX], Recover::Same);
}
