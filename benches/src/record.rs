//! Records the benchmark's workloads with perf.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

/// Records each workload whose program is installed into `folder`, unless it is there already. Returns the recordings.
pub fn record(folder: &Path) -> Result<Vec<PathBuf>> {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("workloads/record");
    ensure!(
        Command::new(&script).arg(folder).status()?.success(),
        "{} failed",
        script.display()
    );
    let mut files = std::fs::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>>>()?;
    files.retain(|path| {
        path.extension()
            .is_some_and(|extension| extension == "data")
    });
    files.sort();
    ensure!(
        !files.is_empty(),
        "nothing was recorded: is perf installed, and allowed to sample?"
    );
    Ok(files)
}
