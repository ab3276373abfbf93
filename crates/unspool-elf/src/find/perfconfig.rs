//! `buildid.dir` of perf-config(1), which moves the build-id cache.

use std::env;
use std::io::Read;
use std::path::PathBuf;

use crate::files::open::host_path;
use crate::files::open::open_regular;

/// How much of a configuration file is read.
const MAX_SIZE: u64 = 1 << 20;

/// The directory that perf's configuration names. The user's file overrides the system's.
pub(super) fn buildid_dir() -> Option<PathBuf> {
    let is_on = |name| {
        let value = env::var(name).unwrap_or_default().to_lowercase();
        !matches!(value.as_str(), "" | "0" | "false" | "no" | "off")
    };
    let files = match env::var_os("PERF_CONFIG") {
        Some(only) => [Some(only.into()), None],
        None => [
            env::home_dir()
                .map(|home| home.join(".perfconfig"))
                .filter(|_| !is_on("PERF_CONFIG_NOGLOBAL")),
            (!is_on("PERF_CONFIG_NOSYSTEM")).then(|| "/etc/perfconfig".into()),
        ],
    };
    let folder = files.into_iter().flatten().find_map(|path| {
        let mut text = Vec::new();
        let file = open_regular(path).ok()?;
        file.take(MAX_SIZE).read_to_end(&mut text).ok()?;
        last_setting(&text)
    });
    Some(host_path(&folder.filter(|folder| !folder.is_empty())?))
}

fn last_setting(text: &[u8]) -> Option<Vec<u8>> {
    let (mut in_section, mut found) = (false, None);
    for line in text.split(|&byte| byte == b'\n') {
        let mut line = line.trim_ascii();
        if let Some((section, rest)) = line.strip_prefix(b"[").and_then(|line| split(line, b']')) {
            in_section = section.eq_ignore_ascii_case(b"buildid");
            line = rest;
        }
        if let Some((name, value)) = split(line, b'=')
            && in_section
            && name.eq_ignore_ascii_case(b"dir")
        {
            found = Some(unquote(value));
        }
    }
    found
}

fn split(line: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = memchr::memchr(separator, line)?;
    Some((line[..at].trim_ascii(), line[at + 1..].trim_ascii()))
}

/// A value may have quotes and backslashes, and a comment after it.
fn unquote(value: &[u8]) -> Vec<u8> {
    let (mut plain, mut is_quoted) = (Vec::new(), false);
    let mut bytes = value.iter().copied();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_quoted = !is_quoted,
            b'\\' => plain.extend(bytes.next()),
            b'#' | b';' if !is_quoted => return plain.trim_ascii_end().to_vec(),
            _ => plain.push(byte),
        }
    }
    plain
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_last_setting_of_the_right_section_counts() {
        for (text, folder) in [
            ("[buildid]\n\tdir = /a\n", Some("/a")),
            ("[buildid]\r\ndir=/a\r\nDir = /b c ; why\r\n", Some("/b c")),
            ("[buildid] dir = \"/a#\\\"b\" # why", Some("/a#\"b")),
            ("[buildid]\n# dir = /a\n[report]\ndir = /b", None),
        ] {
            let found = super::last_setting(text.as_bytes());
            assert_eq!(found.as_deref(), folder.map(str::as_bytes), "{text}");
        }
    }
}
