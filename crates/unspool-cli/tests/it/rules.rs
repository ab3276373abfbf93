//! `unspool rules`, on x86-64 assembly.
#![cfg(target_arch = "x86_64")]

use serde_json::{Value, json};

use crate::Folder;

/// Links a library of these functions, each a name and its lines. `cfi` stands for the directives
/// that begin and end an FDE.
fn library(functions: &[(&str, &str)]) -> Folder {
    let text = functions.iter().map(|(name, body)| {
        let body = match body.strip_prefix("cfi;") {
            Some(body) => format!(".cfi_startproc; {body}; .cfi_endproc"),
            None => body.to_string(),
        };
        format!(".p2align 4; .type {name}, @function; {name}: {body}; .size {name}, .-{name}\n")
    });
    let folder = Folder::new();
    std::fs::write(folder.path("a.s"), String::from_iter(text)).unwrap();
    folder.ok("cc -shared -nostdlib a.s -o a.so");
    folder
}

const PUSH: &str = "push %rbx; .cfi_adjust_cfa_offset 8";
const POP: &str = "pop %rbx; .cfi_adjust_cfa_offset -8";

/// The lines of a command's output, without their addresses.
fn lines(text: &str) -> Vec<&str> {
    let rest = text.lines().filter_map(|line| line.split_once(' '));
    rest.map(|(_, rest)| rest).collect()
}

#[test]
fn a_function_has_rows_with_or_without_cfi() {
    let folder = library(&[
        (
            "described",
            &format!("cfi; {PUSH}; nop; call *%rdi; {POP}; ret"),
        ),
        (
            "_ZN4bare6framedEv",
            "push %rbp; mov %rsp, %rbp; call *%rdi; pop %rbp; ret",
        ),
        (
            "computed",
            "cfi; .cfi_escape 0x0f, 4, 0x77, 0, 0x06, 0x06; ret",
        ),
        ("start", "cfi; .cfi_undefined rip; call *%rdi; hlt"),
    ]);
    let rows = |name| folder.ok(&format!("unspool rules a.so --function {name}"));
    let [entry, pushed] = [
        "cfi    cfa=rsp+8 ra=[cfa-8]",
        "cfi    cfa=rsp+16 ra=[cfa-8]",
    ];
    assert_eq!(lines(&rows("described")), [entry, pushed, entry]);
    let framed = rows("bare::framed");
    assert!(
        lines(&framed).contains(&"code   cfa=rbp+16 ra=[cfa-8] rbp=[cfa-16]"),
        "{framed}"
    );
    assert_eq!(lines(&rows("computed")), ["cfi    full_walk"]);
    assert_eq!(lines(&rows("start")), ["cfi    root"]);
    assert!(
        folder
            .fails("unspool rules a.so --function absent")
            .contains("no function called absent")
    );

    let table: Value = serde_json::from_str(&folder.ok("unspool rules a.so --json")).unwrap();
    let rows = table["rows"].as_array().unwrap();
    assert_eq!(rows.len(), folder.ok("unspool rules a.so").lines().count());
    assert_eq!(
        rows[1]["cfa"],
        json!({"base": 7, "offset": 16, "load": false, "addend": 0})
    );
    assert_eq!(
        rows[1]["ra"],
        json!({"base": "cfa", "offset": -8, "load": true, "addend": 0})
    );
    assert_eq!(rows[1]["start"], rows[0]["end"]);
}

#[test]
fn the_check_names_each_false_instruction_and_fails() {
    let folder = library(&[
        ("no_rows", "cfi; push %rbx; nop; pop %rbx; ret"),
        (
            "late_row",
            "cfi; push %rbx; xor %eax, %eax; .cfi_adjust_cfa_offset 8; pop %rbx; .cfi_adjust_cfa_offset -8; ret",
        ),
        (
            "no_restore",
            &format!("cfi; {PUSH}; jz 1f; {POP}; ret; 1: pop %rbx; ret"),
        ),
        (
            "lost_fp",
            "cfi; mov %rbp, %r11; xor %ebp, %ebp; mov %r11, %rbp; ret",
        ),
        (
            "wrong_slot",
            "cfi; push %rbp; .cfi_adjust_cfa_offset 8; .cfi_offset rbp, -8; hlt",
        ),
        ("aligned", "cfi; and $-32, %rsp; hlt"),
        ("case", "cfi; jmp *%rdi; .cfi_adjust_cfa_offset 8; ret"),
    ]);
    let ran = folder.shell("unspool rules --check a.so");
    assert_eq!(ran.code, Some(1));
    let found = lines(&ran.out);
    let places: Vec<_> = found
        .iter()
        .filter_map(|line| Some(line.split_once(':')?.0))
        .collect();
    let expected = "no_rows+0x1 no_rows+0x2 late_row+0x1 no_restore+0x5 lost_fp+0x5 wrong_slot+0x1 aligned+0x4 case+0x2";
    assert_eq!(places.join(" "), expected);
    assert_eq!(
        found[0],
        "no_rows+0x1: the table has cfa=rsp+8 ra=[cfa-8], but the code has cfa=rsp+16 ra=[cfa-8]"
    );

    let ran = folder.shell("unspool rules --check --json --function late_row a.so");
    let report: Value = serde_json::from_str(&ran.out).unwrap();
    assert_eq!(report["disagreements"][0]["code"], "cfa=rsp+16 ra=[cfa-8]");
    assert_eq!(
        (ran.code, &report["functions_checked"]),
        (Some(1), &json!(1))
    );
}

#[test]
fn true_cfi_passes_the_check() {
    let folder = library(&[
        (
            "no_return",
            &format!("cfi; jz 1f; {PUSH}; call *%rdi; nop; .cfi_adjust_cfa_offset -8; 1: ret"),
        ),
        (
            "landing_pad",
            &format!("cfi; nop; .cfi_adjust_cfa_offset 8; {POP}; ret"),
        ),
        ("jump_by_return", &format!("cfi; {PUSH}; ret")),
    ]);
    assert!(folder.ok("unspool rules --check a.so").starts_with("0 of "));
    assert!(
        folder
            .ok("unspool rules --check bin/demo")
            .starts_with("0 of ")
    );
}

#[test]
fn paths_that_never_run_in_the_function_are_no_false_alarm() {
    let saved = "push %rbp; .cfi_adjust_cfa_offset 8; .cfi_offset rbp, -16";
    let restored = "pop %rbp; .cfi_adjust_cfa_offset -8; ret";
    let folder = library(&[
        (
            "unrolled_store",
            &format!(
                "cfi; {saved}; mov %rsi, %rbp; jz 1f; mov %rbp, (%rsp); 1: call *%rdx; {restored}"
            ),
        ),
        (
            "inline_clone",
            &format!(
                "cfi; {saved}; mov $56, %eax; syscall; test %eax, %eax; jnz 1f
                pop %rdx; pop %rdi; call *%rdx; mov $60, %eax; syscall
                1: call *%rbx; nop; {restored}"
            ),
        ),
    ]);
    folder.ok("unspool rules --check a.so --function unrolled_store");
    let rows = folder.ok("unspool rules a.so --function inline_clone");
    let parent = [
        "cfi    cfa=rsp+16 ra=[cfa-8] rbp=[cfa-16]",
        "cfi    cfa=rsp+8 ra=[cfa-8]",
    ];
    assert!(lines(&rows).ends_with(&parent), "{rows}");
}

#[test]
fn data_among_code_is_not_checked() {
    // The constants would be `push %rbx; push %rbx; ret`.
    let function =
        |exit| format!("cfi; {PUSH}; lea 1f(%rip), %rax; {exit}; 1: .byte 0x53, 0x53, 0xc3");
    let folder = library(&[
        ("jumps", &function("jmp *%rdi")),
        ("calls", &function("call *%rdi")),
    ]);
    folder.ok("unspool rules --check a.so");
}

#[test]
fn a_check_of_nothing_does_not_pass() {
    let folder = library(&[("bare", "push %rbx; pop %rbx; ret")]);
    let said = folder.fails("unspool rules --check a.so");
    assert!(said.contains("a.so: nothing was checked"), "{said}");
}

#[test]
fn false_rows_are_replaced_unless_the_cfi_alone_is_asked_for() {
    let folder = library(&[
        ("no_rows", "cfi; push %rbx; pop %rbx; ret"),
        ("bare", "ret"),
    ]);
    let rows = |words| folder.ok(&format!("unspool rules a.so {words}"));
    let entry = "cfi    cfa=rsp+8 ra=[cfa-8]";
    assert_eq!(
        lines(&rows("--function no_rows")),
        [entry, "code   cfa=rsp+16 ra=[cfa-8]", entry]
    );
    assert_eq!(lines(&rows("--cfi-only")), [entry]);
    assert_eq!(rows("--cfi-only --function bare"), "");
}

#[test]
fn a_signal_trampoline_has_a_row_that_reads_the_context() {
    let folder = library(&[("restore", "mov $15, %rax; syscall")]);
    let rows = folder.ok("unspool rules a.so --function restore");
    let wanted = "signal cfa=[rsp+160]+0 ra=[rsp+168] rbp=[rsp+120]";
    assert_eq!(lines(&rows), [wanted]);
}

#[test]
fn a_table_is_whole_though_its_binary_is_truncated_meanwhile() {
    // The rows are more than a pipe holds, so the command is still at work when the first one is read.
    let body = format!("cfi; {PUSH}; {POP}; ret");
    let names = Vec::from_iter((0..5000).map(|number| format!("f{number}")));
    let folder = library(&Vec::from_iter(
        names.iter().map(|name| (&name[..], &body[..])),
    ));
    let whole = folder.ok("unspool rules a.so");
    let ran = folder.shell("unspool rules a.so | { dd bs=1 count=1 status=none; : >a.so; cat; }");
    assert!(whole.len() > 300_000 && ran.out == whole, "{}", ran.err);
    assert_eq!(ran.err, "");
}

#[test]
fn a_file_with_no_linked_code_says_so() {
    let folder = library(&[("f", "ret")]);
    assert!(
        folder
            .fails("cc -c a.s; unspool rules a.o")
            .contains("a.o: it is an object file")
    );
    assert!(
        folder
            .fails("unspool rules a.s")
            .contains("a.s: not an ELF file")
    );
}

/// A folder with these programs, which are those of `tests/formats/`.
fn foreign(seeds: &[(&str, &str)]) -> Folder {
    let folder = Folder::new();
    for (seed, name) in seeds {
        let seed = format!("{}/../../fuzz/seeds/{seed}", env!("CARGO_MANIFEST_DIR"));
        std::fs::copy(seed, folder.path(name)).unwrap();
    }
    folder
}

#[test]
fn a_pe_file_has_rows_and_is_checked_at_every_instruction() {
    let folder = foreign(&[("pe/x86_64", "a.exe")]);
    let rows = folder.ok("unspool rules a.exe --function by_hand");
    let frames = lines(&rows)
        .into_iter()
        .map(|row| row.split_whitespace().nth(1).unwrap());
    assert_eq!(
        Vec::from_iter(frames).join(" ").replace("cfa=", ""),
        "rsp+8 rsp+16 rsp+24 rsp+80 rsi+64 rsp+24 rsp+16 rsp+8"
    );
    folder.ok("unspool rules --check a.exe");
    // A `sub rsp, 32` is said to take 48.
    let info = |size| [1, 5, 2, 0, 5, size, 1, 0x30];
    folder.replace("a.exe", &info(0x32), &info(0x52));
    let ran = folder.shell("unspool rules --check a.exe");
    let wanted = "indirect_tail+0x5: the table has cfa=rsp+64";
    assert!(
        ran.code == Some(1) && ran.out.contains(wanted),
        "{}",
        ran.out
    );
}

#[test]
fn a_macho_file_has_rows_and_is_checked_at_its_calls() {
    let folder = foreign(&[("macho/x86_64", "intel"), ("macho/aarch64", "arm")]);
    let rows = folder.ok("unspool rules arm --arch arm64 --function by_hand");
    assert!(
        rows.contains("cfa=sp+0 ra=x30") && rows.contains("cfi    cfa=x29+16"),
        "{rows}"
    );
    assert!(
        folder
            .fails("unspool rules arm --arch x86_64")
            .contains("no code for x86_64")
    );
    folder.ok("unspool rules --check arm");
    folder.ok("unspool rules --check intel");
    // `needs_dwarf` now pushes twice before it copies sp to rbx.
    folder.replace(
        "intel",
        &[0x53, 0x48, 0x89, 0xe3, 0x48, 0x83],
        &[0x53, 0x53, 0x54, 0x5b, 0x48, 0x83],
    );
    let ran = folder.shell("unspool rules --check intel");
    assert!(
        ran.code == Some(1) && ran.out.contains("needs_dwarf"),
        "{}",
        ran.out
    );
}

#[test]
#[ignore = "needs clang and lld"]
fn a_private_function_of_a_32_bit_dll_is_no_part_of_the_export_before_it() {
    let folder = Folder::new();
    let text = ".intel_syntax noprefix
        .globl _entry; _entry: call private; ret
        .p2align 4, 0xcc
        private: push esi; push 1; call dword ptr [hook]; add esp, 4; pop esi; ret
        .data; hook: .long 0\n";
    std::fs::write(folder.path("a.s"), text).unwrap();
    folder.ok("clang --target=i686-pc-windows-msvc -c a.s
        lld-link /dll /noentry /nodefaultlib /safeseh:no /export:entry a.o /out:a.dll");
    let export = folder.ok("unspool rules a.dll --function entry");
    assert_eq!(lines(&export), ["code   cfa=esp+4 ra=[cfa-4]"]);
    let all = folder.ok("unspool rules a.dll");
    assert!(
        all.contains("cfa=esp+12") && !all.contains("no_unwind_info"),
        "{all}"
    );
}

#[test]
#[ignore = "needs gcc for i686"]
fn a_32_bit_stub_of_a_fatal_function_does_not_return() {
    let folder = Folder::new();
    let text = ".type g, @function; g: sub $8, %esp; push %eax; call abort@plt
        inc %eax; ud2; .size g, .-g\n";
    std::fs::write(folder.path("a.s"), text).unwrap();
    folder.ok("i686-linux-gnu-gcc -shared -nostdlib a.s -o a.so");
    let rows = folder.ok("unspool rules a.so --function g");
    assert!(!lines(&rows).last().unwrap().contains("esp+16"), "{rows}");
}

#[test]
fn a_case_whose_rows_all_miss_a_push_is_corrected_from_its_start() {
    let case = ".cfi_def_cfa_offset 8; inc %eax; inc %eax";
    let folder = library(&[("f", &format!("cfi; {PUSH}; jmp *%rdi; {case}; {POP}; ret"))]);
    let rows = folder.ok("unspool rules a.so --function f");
    let sizes = lines(&rows)
        .into_iter()
        .map(|row| row.split_whitespace().nth(1).unwrap());
    assert_eq!(
        Vec::from_iter(sizes),
        [8, 16, 16, 8].map(|size| format!("cfa=rsp+{size}"))
    );
}

#[test]
fn a_search_table_that_is_out_of_order_is_not_crossed_byte_by_byte() {
    let folder = library(&["a", "b", "c", "d", "e", "f", "g", "h"].map(|name| (name, "cfi; ret")));
    let clean = std::fs::read(folder.path("a.so")).unwrap();
    let header = clean.windows(4).position(|it| it == [1, 0x1b, 3, 0x3b]);
    for entry in 0..8 {
        let mut damaged = clean.clone();
        damaged[header.unwrap() + 12 + 8 * entry + 3] = 0x80;
        std::fs::write(folder.path("b.so"), damaged).unwrap();
        let rows = folder.ok("timeout 60 unspool rules b.so");
        assert!(rows.contains("cfa=rsp+8"), "{rows}");
        let check = folder.ok("timeout 60 unspool rules --check b.so");
        assert!(check.starts_with("0 of"), "{check}");
    }
}

#[test]
fn a_branch_to_an_empty_cold_part_does_not_lead_into_another_function() {
    let framed = "push %rbx; call *%rdi; cmp $4, %eax; ja other; call *%rdi; ud2";
    let folder = library(&[
        ("other", "push %rbx; call *%rdi; pop %rbx; ret"),
        ("filler", "ret; .fill 20000, 1, 0xcc"),
        ("framed", framed),
    ]);
    let rows = folder.ok("unspool rules a.so --function framed");
    let expected = [8, 16].map(|size| format!("code   cfa=rsp+{size} ra=[cfa-8]"));
    assert_eq!(lines(&rows), expected);
}

#[test]
fn functions_that_share_their_code_are_left_to_the_full_walk() {
    let names: Vec<_> = (0..20_000).map(|number| format!("f{number}")).collect();
    let falling = names
        .iter()
        .map(|name| format!(".type {name}, @function; {name}: inc %eax"));
    let body = format!("{}; ret", Vec::from_iter(falling).join("; "));
    let rows = library(&[("all", &body)]).ok("unspool rules a.so");
    let (first, rest) = rows.split_once('\n').unwrap();
    assert!(first.ends_with("cfa=rsp+8 ra=[cfa-8]"), "{first}");
    assert!(rest.contains("full_walk") && !rest.contains("no_unwind_info"));
}
