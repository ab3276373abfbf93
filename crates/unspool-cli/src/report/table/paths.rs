//! The paths of source files and binaries, as `unspool report` shows them.

use foldhash::HashMap;

/// A path without `.` and `..`. Each unit spells a header's path from its own directory.
pub fn normalized(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match (part, parts.last()) {
            (".", _) | ("", Some(_)) => {}
            ("..", Some(&last)) if !matches!(last, "" | "..") => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

/// For each path its file's name, with as many directories as tell it from the other paths.
pub fn shortest_unique<'a>(paths: impl Iterator<Item = &'a str>) -> HashMap<&'a str, &'a str> {
    // Sorted from their ends, the paths that share the most with one are its neighbours.
    let mut paths = Vec::from_iter(paths);
    paths.sort_unstable_by(|a, b| a.rsplit('/').cmp(b.rsplit('/')));
    paths.dedup();
    let shorten = |(index, &path): (usize, &&'a str)| {
        let shared = [index.wrapping_sub(1), index + 1].map(|other| {
            let other = paths.get(other).into_iter().flat_map(|it| it.rsplit('/'));
            path.rsplit('/')
                .zip(other)
                .take_while(|(a, b)| a == b)
                .count()
        });
        let slash = path.rmatch_indices('/').nth(shared[0].max(shared[1]));
        (path, slash.map_or(path, |(at, _)| &path[at + 1..]))
    };
    paths.iter().enumerate().map(shorten).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_file_has_one_spelling_and_the_shortest_that_is_its_own() {
        let paths = ["/a/./b/../c.h", "./x//y.c", "../../z.c", "/../w.c"];
        assert_eq!(
            paths.map(normalized),
            ["/a/c.h", "x/y.c", "../../z.c", "/../w.c"]
        );
        let paths = [
            "/s/ptr/mod.rs",
            "/s/a/io/mod.rs",
            "/s/b/io/mod.rs",
            "mod.rs",
        ];
        let short = shortest_unique(paths.into_iter().chain(["/s/a.c", "/s/a.c"]));
        assert_eq!(
            paths.map(|path| short[path]),
            ["ptr/mod.rs", "a/io/mod.rs", "b/io/mod.rs", "mod.rs"]
        );
        assert_eq!(short["/s/a.c"], "a.c");
    }
}
