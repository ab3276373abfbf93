//! Files that change while they are mapped. The libraries are called directly, to choose the moment.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use unspool::{End, Unwinder};
use unspool_elf::{Binaries, CoreDump, ElfFile, Search};
use unspool_perf::{Recording, Session};
use unspool_symbols::Symbolizer;

use crate::build::{Attr, CODE, Container, P, program};
use crate::{Folder, SAMPLES};

const CHANGED: &str = "overwritten or truncated while it was being read";

/// Makes a file large enough to be mapped, and old enough for a write to show in its time.
fn prepare(path: &Path) {
    let file = File::options().write(true).open(path).unwrap();
    file.set_len(file.metadata().unwrap().len().max(200_000))
        .unwrap();
    file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
}

/// Writes without truncating, and waits for the next look at the file's time.
fn write_in_place(path: &Path, bytes: &[u8]) {
    let file = File::options().write(true).open(path).unwrap();
    file.write_all_at(bytes, 0).unwrap();
    std::thread::sleep(Duration::from_millis(30));
}

type Stack = (Vec<(u64, Option<String>)>, End);

/// The demo's stacks, the warnings and the error, if `change` is called after the first sample.
fn read(folder: &Folder, change: impl FnOnce()) -> (Vec<Stack>, String) {
    let binaries = Binaries::new(Search::new().binaries(folder.path("bin")));
    let mut recording =
        Recording::open(folder.path("perf.data"), Session::new(binaries.clone())).unwrap();
    let (mut symbolizer, mut stacks, mut change) = (Symbolizer::new(), Vec::new(), Some(change));
    let error = loop {
        let sample = match recording.next_sample() {
            Ok(Some(sample)) => sample,
            Ok(None) => break String::new(),
            Err(error) => break error.to_string(),
        };
        let frames = sample.frames().iter().map(|frame| {
            let names = symbolizer.in_space(
                &binaries,
                sample.address_space(),
                None,
                frame.lookup_address(),
            );
            (frame.address(), names.function().name().map(str::to_owned))
        });
        stacks.push((frames.collect(), sample.end()));
        change.take().into_iter().for_each(|change| change());
    };
    assert!(matches!(recording.next_sample(), Ok(None)));
    (stacks, binaries.warnings().concat() + &error)
}

#[test]
fn an_overwritten_binary_gives_no_wrong_frame_or_name() {
    let truth = read(&Folder::new(), || {}).0;
    let other = Folder::new();
    prepare(&other.path("bin/demo"));
    other.replace("bin/demo", b"\0search\0", b"\0sneaky\0");
    let renamed = other.read("bin/demo");
    // Another build, in which each frame that had two words has three.
    let id = ElfFile::from_bytes(renamed.clone())
        .unwrap()
        .build_id()
        .cloned()
        .unwrap();
    other.replace("bin/demo", b"\x0e\x10", b"\x0e\x18");
    let same_id = other.read("bin/demo");
    other.replace("bin/demo", id.as_bytes(), &vec![7; id.as_bytes().len()]);
    let rebuilt = other.read("bin/demo");

    // The last two keep the file's time, so that only the canary or the build id can tell.
    let changes: [&dyn Fn(&Path); 4] = [
        &|path| fs::write(path, "").unwrap(),
        &|path| write_in_place(path, &renamed),
        &|path| (fs::write(path, &same_id).unwrap(), prepare(path)).1,
        &|path| (write_in_place(path, &rebuilt), prepare(path)).1,
    ];
    for change in changes {
        let folder = Folder::new();
        prepare(&folder.path("bin/demo"));
        let (stacks, said) = read(&folder, || change(&folder.path("bin/demo")));
        assert!(said.contains(CHANGED) && stacks.len() == SAMPLES, "{said}");
        assert!(stacks.iter().any(|(_, end)| *end == End::ModuleMissing));
        for (stack, truth) in stacks.iter().zip(&truth) {
            assert!(
                stack.0.len() == truth.0.len()
                    || stack.0.len() < truth.0.len() && stack.1 == End::ModuleMissing
            );
            for ((address, name), truth) in stack.0.iter().zip(&truth.0) {
                assert!(*address == truth.0 && (name.is_none() || *name == truth.1));
            }
        }
    }
}

#[test]
fn a_thread_that_blocks_sigbus_survives_the_truncation_of_what_another_has_mapped() {
    for (name, is_naming) in [("bin/demo", true), ("bin/demo", false), ("perf.data", true)] {
        let folder = Folder::new();
        prepare(&folder.path("bin/demo"));
        let binaries = Binaries::new(Search::new().binaries(folder.path("bin")));
        let session = Session::new(binaries.clone());
        let mut recording = Recording::open(folder.path("perf.data"), session).unwrap();
        let first = recording.next_sample().unwrap().unwrap();
        let pc = first.frames()[0].address();
        let (binary, offset) = binaries.locate(first.address_space(), pc).unwrap();
        fs::write(folder.path(name), "").unwrap();

        let read = || {
            // SAFETY: the set is filled before it is used.
            let block_all = || unsafe {
                let (mut all, mut old) = std::mem::zeroed();
                libc::sigfillset(&mut all);
                libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut old);
                libc::sigismember(&old, libc::SIGBUS) == 1
            };
            block_all();
            if is_naming {
                let names = Symbolizer::new().in_binary(&binary, offset);
                assert_eq!(names.function().name().is_none(), name == "bin/demo");
            }
            let samples =
                std::iter::from_fn(|| recording.next_sample().map(|it| it.map(drop)).transpose());
            let errors = String::from_iter(samples.filter_map(|it| Some(it.err()?.to_string())));
            assert!((binaries.warnings().concat() + &errors).contains(CHANGED));
            assert!(block_all(), "the mask was not restored");
        };
        std::thread::scope(|scope| drop(scope.spawn(read)));
    }
}

#[test]
fn a_binary_that_is_replaced_and_a_recording_that_grows_lose_nothing() {
    let folder = Folder::new();
    prepare(&folder.path("bin/demo"));
    let change = || drop(folder.ok("echo >new; mv new bin/demo; echo >>perf.data; sleep 0.03"));
    assert_eq!(read(&folder, change), read(&Folder::new(), || {}));
}

#[test]
fn an_overwritten_recording_ends_with_an_error() {
    let truth = read(&Folder::new(), || {}).0;
    let other = Folder::new();
    other.replace("perf.data", b"\xed\x03\x40\0", b"\x89\x01\x40\0");
    let other = other.read("perf.data");
    let changes: [&dyn Fn(&Path); 3] = [
        &|path| fs::write(path, "").unwrap(),
        &|path| fs::write(path, &other).unwrap(),
        &|path| write_in_place(path, &other),
    ];
    for change in changes {
        let folder = Folder::new();
        let file = File::open(folder.path("perf.data")).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let (stacks, said) = read(&folder, || change(&folder.path("perf.data")));
        assert!(
            said.contains("perf.data") && said.contains(CHANGED),
            "{said}"
        );
        assert_eq!(stacks, truth[..1]);
    }
}

#[test]
fn a_truncated_core_dump_gives_cut_stacks_and_a_warning() {
    let folder = crate::dumps::with_dump(0x1_0108);
    prepare(&folder.path("core"));
    let core = CoreDump::open(folder.path("core"), Search::new()).unwrap();
    let depth = || {
        core.unwind(&mut Unwinder::new(), &core.threads()[0])
            .frames()
            .len()
    };
    assert_eq!((depth(), core.warnings()), (2, vec![]));
    fs::write(folder.path("core"), "").unwrap();
    assert_eq!(depth(), 1);
    assert!(core.warnings().concat().contains(CHANGED));
}

#[test]
fn a_binary_without_a_build_id_is_refused_if_it_was_written_after_the_recording() {
    let (folder, e) = (Folder::new(), Attr::dwarf());
    let path = folder.path("bin/1").display().to_string();
    fs::write(&path, program(1, 2 * CODE)).unwrap();
    let (file, mut map) = (fs::metadata(&path).unwrap(), e.load(P, 1, &path));
    let device = u64::from(libc::major(file.dev())) | u64::from(libc::minor(file.dev())) << 32;
    map[40..56].copy_from_slice([device, file.ino()].map(u64::to_le_bytes).as_flattened());
    fs::write(
        folder.path("perf.data"),
        Container::new(&e, vec![map, e.work(P, 2, "/bin/1")]).file(),
    )
    .unwrap();
    assert_eq!(folder.shell("unspool fold").err, "");
    let ran = folder.shell("touch -d '1 hour ago' perf.data; unspool fold");
    assert!(
        ran.err.contains("overwritten since the recording"),
        "{}",
        ran.err
    );
}

#[test]
#[ignore = "builds the libraries again"]
fn a_program_that_aborts_on_a_panic_survives_a_truncation_during_a_lookup() {
    let (folder, here) = (Folder::new(), env!("CARGO_MANIFEST_DIR"));
    let manifest = format!(
        "package = {{ name = 'truncating', edition = '2024' }}
        bin = [{{ name = 'truncating', path = '{here}/tests/programs/truncating.rs' }}]
        profile.dev = {{ panic = 'abort', debug = false }}
        dependencies.unspool-elf = {{ path = '{here}/../unspool-elf', default-features = false }}
        dependencies.unspool-symbols = {{ path = '{here}/../unspool-symbols', default-features = false, features = ['source'] }}"
    );
    fs::write(folder.path("Cargo.toml"), manifest).unwrap();
    fs::copy(
        format!("{here}/../../Cargo.lock"),
        folder.path("Cargo.lock"),
    )
    .unwrap();
    let status = std::process::Command::new(env!("CARGO"))
        .args(["run", "--quiet", "--offline", "--target-dir"])
        .arg(concat!(env!("CARGO_TARGET_TMPDIR"), "/panic-abort"))
        .current_dir(folder.path(""))
        .status();
    assert!(status.unwrap().success());
}
