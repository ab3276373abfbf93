//! Ground truth for PE and Mach-O.
//!
//! The program in `formats/` needs nothing of its system, so Linux can run it. Its sections are laid
//! out as their own loader would, and wrapped in an ELF file for the stepper. The run then maps the
//! original in place of that wrapper.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection, ObjectSymbol, SectionKind};
use unspool::Arch;

use crate::qemu::{self, Target};
use crate::stepper::Stepper;
use crate::{Backing, Event, Run};

/// One build of the program.
#[derive(Clone, Debug)]
pub struct Build {
    /// The format and the architecture, as in `pe-x86_64`, which also names the assembly file.
    pub target: &'static str,
    /// The compiler and its options.
    pub compiler: String,
}

/// Debian 12's lld cannot link `__eh_frame`. The one that comes with Rust can.
const RUST_LLD: &str = r#"-B"$(rustc --print target-libdir)/../bin/gcc-ld" -mlinker-version=600"#;

impl Build {
    /// A build by clang.
    pub fn clang(target: &'static str, flags: &str) -> Self {
        let msvc = "windows-msvc -Wl,/subsystem:console,/brepro,/entry:RtlUserThreadStart";
        let apple = format!("apple-macos11 {RUST_LLD} libSystem.tbd -Wl,-e,_thread_start");
        let options = match target.split_once('-').unwrap_or_default() {
            ("pe", "x86") => "i686-w64-mingw32 -mno-stack-arg-probe -funwind-tables \
                              -Wl,-e,_RtlUserThreadStart,--no-insert-timestamp"
                .to_owned(),
            ("pe", arch) => format!("{arch}-{msvc} -funwind-tables"),
            (_, arch) => format!("{arch}-{apple} -funwind-tables"),
        };
        let compiler = format!("clang -fuse-ld=lld --target={options} {flags}");
        Self { target, compiler }
    }

    /// A build by mingw's GCC.
    pub fn mingw(target: &'static str, flags: &str) -> Self {
        let (cpu, prefix) = match target {
            "pe-x86" => ("i686", "_"),
            _ => ("x86_64", ""),
        };
        let linker = format!("-Wl,-e,{prefix}RtlUserThreadStart,--no-insert-timestamp");
        let compiler = format!("{cpu}-w64-mingw32-gcc {linker} {flags}");
        Self { target, compiler }
    }

    /// Compiles and links the program, and gives its bytes.
    pub fn file(&self) -> Result<Vec<u8>> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("program.exe");
        let command = format!(
            r#"{} -nostdlib -ffreestanding -fno-stack-protector program.c {}.s -o "$OUT""#,
            self.compiler, self.target
        );
        let output = Command::new("sh")
            .args(["-c", &command])
            .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("formats"))
            .env("OUT", &path)
            .output()?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`{command}` failed: {errors}");
        Ok(fs::read(path)?)
    }

    /// Builds and steps the program.
    pub fn run(&self) -> Result<Run> {
        let (file, folder) = (self.file()?, tempfile::tempdir()?);
        let image = Image::load(&file)?;
        let wrapper = folder.path().join("wrapper");
        fs::write(&wrapper, image.as_elf())?;
        fs::set_permissions(&wrapper, Permissions::from_mode(0o755))?;
        let mut run = match image.arch {
            Arch::Aarch64 => qemu::step(Target::Aarch64, &wrapper)?,
            _ => Stepper::default().run(Command::new(wrapper).env_clear())?,
        };
        let process = run.samples().next().context("no sample")?.process;
        run.events.retain(|event| matches!(event, Event::Sample(_)));
        let maps = image
            .code
            .into_iter()
            .map(|(range, file_offset)| Event::Map {
                process,
                range,
                file_offset,
                backing: Backing::Image(file.clone()),
            });
        run.events.splice(..0, maps);
        Ok(run)
    }
}

/// clang's builds for a target: each level of optimisation, with and without frame pointers.
pub fn matrix(target: &'static str) -> Vec<Build> {
    let mut flags = vec![
        "-O0",
        "-O2 -fno-omit-frame-pointer",
        "-O2 -fomit-frame-pointer",
        "-Oz -fomit-frame-pointer",
    ];
    if target.starts_with("macho") {
        flags.push("-O2 -fno-unwind-tables -fno-asynchronous-unwind-tables");
    }
    flags
        .iter()
        .map(|flags| Build::clang(target, flags))
        .collect()
}

/// The formats and architectures.
pub const TARGETS: [&str; 5] = [
    "pe-x86_64",
    "pe-aarch64",
    "pe-x86",
    "macho-x86_64",
    "macho-aarch64",
];

/// The runs that are kept in `runs/`, so that every target is tested without its compiler.
pub fn kept_runs() -> Vec<(PathBuf, Build)> {
    let clang = TARGETS.map(|target| ("clang", Build::clang(target, "-O2 -fomit-frame-pointer")));
    let mingw = ["pe-x86_64", "pe-x86"].map(|target| ("gcc", Build::mingw(target, "-O2")));
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("runs");
    let builds = clang.into_iter().chain(mingw);
    builds
        .map(|(name, build)| (folder.join(format!("{}-{name}.run", build.target)), build))
        .collect()
}

/// A program's memory at the address that its linker chose, where it needs no relocation.
struct Image {
    arch: Arch,
    base: u64,
    entry: u64,
    memory: Vec<u8>,
    /// The addresses and the file offset of each section of code.
    code: Vec<(std::ops::Range<u64>, u64)>,
}

impl Image {
    fn load(bytes: &[u8]) -> Result<Self> {
        let file = object::File::parse(bytes)?;
        let base = file.sections().map(|it| it.address()).min().unwrap_or(0) & !0xffff;
        let named = |name| file.symbols().find(|symbol| symbol.name() == Ok(name));
        let mut image = Self {
            arch: match file.architecture() {
                object::Architecture::Aarch64 => Arch::Aarch64,
                object::Architecture::I386 => Arch::X86,
                _ => Arch::X86_64,
            },
            base,
            entry: named("_thread_start").map_or(file.entry(), |symbol| symbol.address()),
            memory: Vec::new(),
            code: Vec::new(),
        };
        for section in file.sections() {
            let (address, mut data) = (section.address(), section.data()?.to_vec());
            // The only import that is bound before it is called.
            if section.name()? == "__got" {
                data = named("_binder")
                    .context("no binder")?
                    .address()
                    .to_le_bytes()
                    .into();
            }
            let (start, size) = ((address - base) as usize, section.size() as usize);
            image.memory.resize(image.memory.len().max(start + size), 0);
            image.memory[start..][..data.len()].copy_from_slice(&data);
            if section.kind() == SectionKind::Text || section.name()?.starts_with("__stub") {
                let (offset, _) = section
                    .file_range()
                    .context("code that is not in the file")?;
                image.code.push((address..address + section.size(), offset));
            }
        }
        Ok(image)
    }

    /// A static ELF program with one segment, which may be written and run.
    fn as_elf(&self) -> Vec<u8> {
        const HEADERS: u64 = 0x1_0000;
        let word = self.arch.word_size();
        let (class, machine, header_size, segment_size) = match self.arch {
            Arch::X86 => (1, object::elf::EM_386, 52, 32),
            Arch::X86_64 => (2, object::elf::EM_X86_64, 64, 56),
            _ => (2, object::elf::EM_AARCH64, 64, 56),
        };
        let mut elf = vec![0x7f, b'E', b'L', b'F', class, 1, 1];
        elf.resize(16, 0);
        let mut put = |size: usize, values: &[u64]| {
            values
                .iter()
                .for_each(|value| elf.extend(&value.to_le_bytes()[..size]));
        };
        let (executable, load, all_rights, size) = (2, 1, 7, self.memory.len() as u64);
        put(2, &[executable, machine.0.into(), 1, 0]);
        put(word, &[self.entry, header_size, 0]);
        put(2, &[0, 0, header_size, segment_size, 1, 0, 0, 0]);
        // A 32-bit segment has its rights after its sizes, and a 64-bit one before them.
        put(4, &[load, all_rights][..word / 4]);
        put(word, &[HEADERS, self.base, self.base, size, size]);
        put(word, &[all_rights, HEADERS][word / 8..]);
        elf.resize(HEADERS as usize, 0);
        elf.extend(&self.memory);
        elf
    }
}
