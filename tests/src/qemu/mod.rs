//! Ground truth for aarch64, ARM and RISC-V: programs cross-compiled, then stepped under qemu-user.

mod maps;
mod stepper;
mod stub;
mod target;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result, anyhow};

use crate::{Program, Run};
pub use target::Target;

/// How to build and step one program.
#[derive(Clone, Debug, Hash)]
pub struct Plan {
    /// The architecture.
    pub target: Target,
    /// The program's variant, such as `vfork.1`.
    pub program: String,
    /// Options for the cross compiler. They take the place of the variant's `-O2`.
    pub flags: String,
    /// The program's arguments.
    pub arguments: Vec<String>,
    /// Whether to step the dynamic loader's start-up too. It is nine tenths of a small program's
    /// instructions, and the same in all of them.
    pub loader: bool,
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let loader = if self.loader {
            " (with the loader)"
        } else {
            ""
        };
        write!(
            f,
            "{} {} {}{loader}",
            self.target.name(),
            self.program,
            self.flags
        )
    }
}

impl Plan {
    /// Steps from the program's entry point, and has its loops run twice.
    pub fn new(target: Target, program: &str, flags: &str) -> Self {
        Self {
            target,
            program: program.to_owned(),
            flags: flags.to_owned(),
            arguments: vec!["2".to_owned()],
            loader: false,
        }
    }

    /// Builds and steps the program. The run is kept under `cache` and used again until the
    /// source, the plan or the stepper changes.
    pub fn run(&self, cache: &Path) -> Result<Run> {
        let mut program = Program::named(&self.program)?;
        let triple = self.target.triple();
        program.command = (program.command)
            .replace("gcc -O2", &format!("{triple}-gcc {}", self.flags))
            .replace(
                "clang -O2",
                &format!("clang --target={triple} {}", self.flags),
            )
            .replace("objcopy ", &format!("{triple}-objcopy "));

        let mut hasher = DefaultHasher::new();
        let stepper = (include_str!("stepper.rs"), include_str!("target.rs"));
        let header = include_str!("../../programs/chain.h");
        (self, fs::read(&program.source)?, header, stepper).hash(&mut hasher);
        let name = format!("{}-{}", self.target.name(), self.program);
        let folder = cache.join(format!("{name}-{:08x}", hasher.finish() as u32));
        let kept = folder.join("run");
        if let Some(run) = fs::read(&kept)
            .ok()
            .and_then(|b| postcard::from_bytes(&b).ok())
        {
            return Ok(run);
        }
        fs::create_dir_all(&folder)?;
        let run = stepper::Stepper::run(self, &program.build(&folder)?)
            .with_context(|| format!("stepping {name} {}", self.flags))?;
        let bytes = postcard::to_allocvec(&run).map_err(|error| anyhow!("{error}"))?;
        fs::write(kept, bytes)?;
        Ok(run)
    }
}

/// Steps a static program that has been built by other means.
pub fn step(target: Target, program: &Path) -> Result<Run> {
    stepper::Stepper::run(&Plan::new(target, "", ""), program)
}

/// The programs that any architecture can build, and that need no shared library.
const PORTABLE: &[&str] = &[
    "debug_frame.1",
    "deep_stack.1",
    "drap_realign.1",
    "fork_no_exec.1",
    "frame_shapes.1",
    "libc_tour.1",
    "linker_layout.1",
    "longjmp.1",
    "noreturn_tail.1",
    "plt_stub.1",
    "signal_frame.1",
    "signal_frame.2",
    "split_debug.2",
    "stack_hole.1",
    "thread_start.1",
    "vdso.1",
    "vfork.1",
];

/// Every portable program at -O0 and -O2, static and dynamic, then what is particular to the target.
pub fn matrix(target: Target) -> Vec<Plan> {
    let plan = |program, flags: &str| Plan::new(target, program, flags);
    let mut plans = Vec::new();
    for level in ["-O0", "-O2"] {
        let both = [level.to_owned(), format!("{level} -static")];
        plans.extend(
            PORTABLE
                .iter()
                .flat_map(|p| both.each_ref().map(|f| plan(p, f))),
        );
        // The program reads its dynamic section, which RISC-V's loader does not relocate.
        let fixed = if target == Target::Riscv64 {
            " -fno-pie -no-pie"
        } else {
            ""
        };
        plans.push(plan("lazy_binding.1", &format!("{level}{fixed}")));
    }
    plans.push(Plan {
        loader: true,
        ..plan("linker_layout.1", "-O2")
    });
    let bare = "-fno-asynchronous-unwind-tables -fno-unwind-tables";
    let particular: &[&str] = match target {
        Target::Aarch64 => &[
            "-mbranch-protection=standard",
            "-mbranch-protection=pac-ret+leaf+b-key -march=armv8.3-a",
            "-fomit-frame-pointer -march=armv8.2-a+sve",
        ],
        Target::Arm => &[
            "-marm",
            "-marm -mapcs-frame",
            "-mfpu=neon",
            "-mthumb -mno-long-calls -fpic",
        ],
        Target::Riscv64 => &[
            "-msave-restore",
            "-march=rv64g",
            "-mno-relax -fno-omit-frame-pointer",
        ],
    };
    for flags in ["", "-fstack-clash-protection -fstack-protector-all"]
        .iter()
        .chain(particular)
    {
        for level in ["-O0", "-Os", "-O3"] {
            for tables in ["-fasynchronous-unwind-tables", bare, &format!("{bare} -s")] {
                plans.push(plan("frame_shapes.1", &format!("{level} {flags} {tables}")));
            }
        }
    }
    for level in ["-O0", "-O2", "-Oz"] {
        for tables in ["-g", "-funwind-tables", &format!("{bare} -s")] {
            let state = if target == Target::Arm && level != "-O0" {
                " -mthumb"
            } else {
                ""
            };
            plans.push(plan("frame_shapes.2", &format!("{level} {tables}{state}")));
        }
    }
    plans.extend(["-O2 -static -s"].map(|flags| plan("libc_tour.1", flags)));
    plans
}

/// The runs that are kept in `runs/`, so that every architecture is tested without QEMU. Their program holds no
/// code but this project's.
pub fn kept_runs() -> Vec<(PathBuf, Plan)> {
    let bare = "-O2 -fno-asynchronous-unwind-tables -fno-unwind-tables -s";
    let runs = [
        (
            "aarch64-signed-sve",
            Target::Aarch64,
            "-O2 -mbranch-protection=pac-ret+b-key -march=armv8.3-a+sve",
        ),
        ("aarch64-stripped", Target::Aarch64, bare),
        ("arm-debug-frame", Target::Arm, "-O2 -marm -g1"),
        ("thumb-exidx", Target::Arm, "-O2 -mthumb -funwind-tables"),
        ("thumb-stripped", Target::Arm, bare),
        (
            "riscv64-eh-frame",
            Target::Riscv64,
            "-O2 -fasynchronous-unwind-tables",
        ),
        ("riscv64-stripped", Target::Riscv64, bare),
    ];
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let kept = runs.map(|(name, target, flags)| {
        // The build's folders stay out of the program.
        let flags = format!(
            "{flags} -ffile-prefix-map={}=. -fdebug-prefix-map=$PWD=.",
            folder.display()
        );
        (
            folder.join(format!("runs/{name}.run")),
            Plan::new(target, "frame_shapes.3", &flags),
        )
    });
    kept.into()
}
