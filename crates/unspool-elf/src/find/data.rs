//! Finding the files in which a JIT compiler describes its code. They have no build id.

use std::fs;
use std::path::{Path, PathBuf};

use super::hunt::{Hunt, Trust};
use super::{Attempt, Search};
use crate::Identity;
use crate::error::Cause;
use crate::open::resolve_within;

impl Search {
    /// Looks where a binary would be, but for the build-id cache and debuginfod.
    pub(super) fn data_file(&self, identity: &Identity) -> Result<PathBuf, Vec<Attempt>> {
        let (mut hunt, path) = (Hunt::new(identity, self.access), identity.file_path());
        let name = path.file_name().unwrap_or_default();
        let is_map = identity
            .pid()
            .map(Identity::perf_map)
            .is_some_and(|map| map.path() == identity.path());
        let mut places = Vec::new();
        for folder in &self.folders {
            places.push((Ok(folder.root().join(name)), Trust::Given));
            // A map is looked for on the chance that there is one, which is not worth a listing.
            if !is_map && let [only] = folder.named(name) {
                places.push((Ok(only.clone()), Trust::Given));
            }
        }
        match &self.symfs {
            Some(root) => places.extend([
                (resolve_within(root, &path), Trust::Given),
                (Ok(path.clone()), Trust::IfProven),
            ]),
            None => places.push((Ok(path.clone()), Trust::UnlessReplaced)),
        }
        if let Some(pid) = identity.pid().filter(|_| cfg!(target_os = "linux")) {
            let root = PathBuf::from(format!("/proc/{pid}/root"));
            places.extend(match is_map {
                true => perf_map_of_process(pid).map(|path| (Ok(path), Trust::Given)),
                false => root
                    .exists()
                    .then(|| (resolve_within(&root, &path), Trust::IfSameNumber)),
            });
        }
        let found = places.into_iter().find_map(|(place, trust)| {
            let place = place.map_err(|error| hunt.refuse(path.display(), Cause::Io(error)));
            place.ok().filter(|place| hunt.is_data_file(place, trust))
        });
        found.ok_or(hunt.attempts)
    }
}

/// Where a running process would have its perf map. In a container that is under another root, and
/// named for the process's id there.
pub fn perf_map_of_process(pid: u32) -> Option<PathBuf> {
    let process = Path::new("/proc").join(pid.to_string());
    let status = fs::read(process.join("status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let ids = status
        .lines()
        .find_map(|line| line.strip_prefix("NSpid:"))?;
    let inner: u32 = ids.split_whitespace().last()?.parse().ok()?;
    Some(process.join(format!("root/tmp/perf-{inner}.map")))
}
