//! Core dumps made of stepped states give the true stack, on every architecture.

use unspool_builders::elf as image;

use image::{Image, PT_LOAD, PT_NOTE, READ_EXECUTE, READ_WRITE, note};
use unspool::{Arch, Unwinder};
use unspool_elf::{CoreDump, Search};
use unspool_tests::qemu::kept_runs;
use unspool_tests::{Backing, Replay, Run, Sample};

/// The kernel's `elf_prstatus` for a sample. The names are those of each `user_regs_struct`.
fn status(sample: &Sample) -> Vec<u8> {
    let registers = sample.registers();
    let by_number = |count| {
        (0..count)
            .map(|number| registers.get(number).unwrap_or(0))
            .collect::<Vec<_>>()
    };
    let by_name = |dwarf: &str, order: &str| -> Vec<_> {
        let value = |name| registers.get(dwarf.split(' ').position(|known| known == name)? as u16);
        order
            .split(' ')
            .map(|name| {
                if name == "ip" {
                    sample.pc
                } else {
                    value(name).unwrap_or(0)
                }
            })
            .collect()
    };
    let words = match registers.arch() {
        Arch::X86_64 => by_name(
            "ax dx cx bx si di bp sp r8 r9 r10 r11 r12 r13 r14 r15",
            "r15 r14 r13 r12 bp bx r11 r10 r9 r8 ax cx dx si di orig_ax ip cs flags sp ss",
        ),
        Arch::X86 => by_name(
            "ax cx dx bx sp bp si di",
            "bx cx dx si di bp ax ds es fs gs orig_ax ip cs flags sp ss",
        ),
        Arch::Aarch64 => [by_number(32), vec![sample.pc, 0]].concat(),
        Arch::Arm => [by_number(15), vec![sample.pc, 0, 0]].concat(),
        _ => [&[sample.pc], &by_number(32)[1..]].concat(),
    };
    let image = Image::new(registers.arch());
    let mut notes = note(
        "CORE",
        1,
        &[
            vec![0; if image.is_64 { 112 } else { 72 }],
            image.words(&words),
        ]
        .concat(),
    );
    if let Some(granules) = registers.get(46) {
        notes.extend(note("LINUX", 0x405, &image.words(&[0, granules * 8])));
    }
    notes
}

/// A dump of the sample's stack and mappings. The images of the run are written to `folder`.
fn dump(replay: &Replay, sample: &Sample, folder: &std::path::Path) -> Image {
    let mut image = Image::new(sample.registers().arch());
    let (mut places, mut paths) = (Vec::new(), String::new());
    for mapping in replay.space(sample).mappings() {
        let range = mapping.range();
        image = image.segment(
            PT_LOAD,
            READ_EXECUTE,
            range.start,
            range.end - range.start,
            [],
        );
        let path = match mapping
            .module()
            .map(|handle| (handle.id(), replay.backing(handle)))
        {
            Some((_, Backing::File(path))) => path.clone(),
            Some((id, Backing::Image(bytes))) => image::write(folder.join(id.to_string()), bytes),
            _ => continue,
        };
        places.extend([range.start, range.end, mapping.file_offset()]);
        paths += &format!("{}\0", path.display());
    }
    let files = [
        image.words(&[places.len() as u64 / 3, 1]),
        image.words(&places),
        paths.into_bytes(),
    ]
    .concat();
    image.kind = 4;
    let notes = [status(sample), note("CORE", 0x4649_4c45, &files)].concat();
    image.segment(PT_NOTE, 0, 0, 0, notes).segment(
        PT_LOAD,
        READ_WRITE,
        sample.sp,
        sample.stack.len() as u64,
        &*sample.stack,
    )
}

/// Dumps some forty states of the run. Each must give what its snapshot gives, and nothing untrue.
fn assert_dumps_unwind(run: &Run) {
    let (folder, mut unwinder) = (tempfile::tempdir().unwrap(), Unwinder::new());
    let (period, mut index, mut exact) = (run.samples().count() / 40, 0, 0);
    Replay::each_sample(run, |replay, sample| {
        index += 1;
        if index % period != 0 {
            return;
        }
        let core =
            CoreDump::new(dump(replay, sample, folder.path()).file(), Search::new()).unwrap();
        let frames = core
            .unwind(&mut unwinder, &core.threads()[0])
            .frames()
            .to_vec();
        let callers: Vec<_> = frames[1..].iter().map(|frame| frame.address()).collect();
        assert!(
            sample.callers.starts_with(&callers),
            "{frames:?}\n{:x?}",
            sample.callers
        );
        let by_snapshot = replay.unwind(&mut unwinder, sample).frames;
        assert!(
            frames.starts_with(&by_snapshot),
            "{frames:?}\n{by_snapshot:?}"
        );
        exact += usize::from(callers == sample.callers);
    });
    assert!(exact >= 30, "only {exact} stacks are whole");
}

#[test]
fn dumps_of_aarch64_arm_and_riscv64_unwind() {
    for (path, _) in kept_runs() {
        assert_dumps_unwind(&Run::load(&path).unwrap());
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs i686-linux-gnu-gcc"]
fn dumps_of_x86_and_x86_64_unwind() {
    for name in ["i386.1", "signal_frame.1"] {
        let program = unspool_tests::Program::named(name).unwrap();
        assert_dumps_unwind(&crate::stepped::step(&program, Default::default()).0);
    }
}
