//! Finding the files in which a JIT compiler describes its code. They have no build id.

use std::path::PathBuf;

use super::candidates::{Candidates, Trust};
use super::{Attempt, Search};
use crate::files::error::Cause;
use crate::files::open::resolve_within;
use crate::identity::{Identity, perf_map_of_process};

impl Search {
    /// Looks where a binary would be, but for the build-id cache and debuginfod.
    pub(super) fn data_file(&self, identity: &Identity) -> Result<PathBuf, Vec<Attempt>> {
        let (mut candidates, path) = (Candidates::new(identity, self.access), identity.file_path());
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
            let place = place.map_err(|error| candidates.refuse(path.display(), Cause::Io(error)));
            place
                .ok()
                .filter(|place| candidates.is_data_file(place, trust))
        });
        found.ok_or(candidates.attempts)
    }
}
